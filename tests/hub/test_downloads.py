"""Downloads from a local Hub that lacks files or fails."""

import re

import pytest
import timm
import transformers
from huggingface_hub import ModelCard, hf_hub_download
from support import image_folder, save_run
from transformers_models import build, save

from timm_rope_vit import convert, export


@pytest.fixture
def served(hub, tmp_path, monkeypatch):
    """The local Hub, holding me/dino, for a client in this process."""
    constants = "huggingface_hub.constants"
    monkeypatch.setattr(
        f"{constants}.HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(f"{constants}.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between retries
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    folder = save(build("dinov2"), tmp_path / "source", transformers.ViTImageProcessor(size=16, image_mean=[0.25] * 3))
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    hub.files |= {("me/dino", file.name): file.read_bytes() for file in folder.iterdir()}
    return hub


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "preprocessor_config.json", "README.md"])
def test_an_outage_is_never_read_as_an_absent_file(served, name):
    served.statuses[name] = 503
    with pytest.raises(OSError, match=f"{name} from me/dino .the Hub answered 503.*hf download me/dino"):
        convert("me/dino")


@pytest.mark.parametrize("is_mirror", [False, True])
def test_an_absent_file_is_no_outage(served, is_mirror):
    del served.files["me/dino", "README.md"]
    served.statuses |= {"README.md": 404} if is_mirror else {}  # without the Hub's header
    assert convert("me/dino").pretrained_cfg["license"] == "unknown"


def test_a_cached_model_converts_alike_offline(served, monkeypatch):
    served.statuses |= {"processor_config.json": 404, "adapter_config.json": 404}  # which the cache cannot record
    online = convert("me/dino").pretrained_cfg
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert convert("me/dino").pretrained_cfg == online
    assert (online["license"], online["mean"]) == ("mit", (0.25,) * 3)


def test_a_model_that_was_cached_without_its_card_converts_offline(served, monkeypatch):
    for name in ("config.json", "model.safetensors", "preprocessor_config.json"):
        hf_hub_download("me/dino", name)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert convert("me/dino").pretrained_cfg["license"] == "unknown"


@pytest.mark.parametrize("model", ["vit_rope_axial_small", "hf-hub:me/gone", "resnet18.a1_in1k"])
def test_a_failed_download_under_run_is_two_lines(served, cli, tmp_path, monkeypatch, model):
    monkeypatch.setattr("sys.argv", [])
    (tmp_path / "script.py").write_text("import sys, timm; timm.create_model(sys.argv[1], pretrained=True)")
    code, _, err = cli("run", tmp_path / "script.py", model)
    repository = model.removeprefix("hf-hub:") if ":" in model else timm.get_pretrained_cfg(model).hf_hub_id
    assert (code, len(err.splitlines())) == (1, 2)
    assert re.search(f"from {repository} .the Hub answered 404.*other weights", err)


def test_the_base_model_outlasts_converting_training_and_exporting(served, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli("convert", "me/dino", "base")[0] == cli("convert", "base", "twice", "--rope", "mixed")[0] == 0
    tuned = timm.create_model("local-dir:twice", pretrained=True, num_classes=2)
    export(tuned, "own loop")
    data, run = image_folder(tmp_path / "data", "ab"), tmp_path / "run.pth.tar"
    for out, pretrained in (("trained", True), ("from scratch", False)):
        save_run(run, tuned, "local-dir:twice", data, model_kwargs={}, pretrained=pretrained)
        assert cli("export", run, out)[0] == 0
    bases = [
        ModelCard.load(f"{out}/README.md").data.base_model for out in ("base", "own loop", "trained", "from scratch")
    ]
    assert bases == ["me/dino", "me/dino", "me/dino", None]


def test_offline_a_download_names_the_repository(served, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(OSError, match=r"HF_HUB_OFFLINE.*hf download facebook/dinov2-small"):
        timm.create_model("vit_pyramid_dinov2_small", pretrained=True, depth=1)
