"""huggingface_hub reads its endpoint at import, so a client that loads from the server is a new process."""

import json
import shlex
import subprocess
from functools import partial

import pytest
import torch
from hub_server import TOKEN
from huggingface_hub import HfApi
from support import COMMAND, contents, image_folder, python, save_run, small
from torch.testing import assert_close

NAME = "vit_rope_mixed_tiny"
LOAD = """
import json, sys, timm, timm_rope_vit, torch
model = timm.create_model(sys.argv[1], pretrained=True).eval()
print(json.dumps([model(torch.ones(1, 3, 16, 20)).tolist(), model.pretrained_cfg.get("label_names")]))
"""


@pytest.fixture
def model(tmp_path):
    model = small(NAME, num_classes=2)
    save_run(tmp_path / "run/model_best.pth.tar", model, NAME, image_folder(tmp_path / "data", ["café", "thé"]))
    return model


@pytest.fixture
def folder(model, tmp_path, cli):
    assert cli("export", tmp_path / "run", tmp_path / "out")[0] == 0
    return tmp_path / "out"


@pytest.mark.ci
def test_a_pushed_run_is_private_and_loads_elsewhere(hub, env, model, tmp_path):
    command = [COMMAND, "export", tmp_path / "run", tmp_path / "out", "--push", "me/drinks"]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")  # a log gets no progress bars
    assert hub.private == {"me/drinks": True}
    assert {name for _, name in hub.files} == {"config.json", "model.safetensors", "README.md"}
    assert b"hf-hub:me/drinks" in hub.files["me/drinks", "README.md"]
    logits, labels = json.loads(python(LOAD, "hf-hub:me/drinks", env=env))
    assert_close(torch.tensor(logits), model(torch.ones(1, 3, 16, 20)))
    assert labels == ["café", "thé"]


@pytest.mark.ci
def test_timms_own_push_works(hub, env, model, folder):
    push = "timm.models.push_to_hf_hub(timm.create_model(sys.argv[1], pretrained=True), 'me/own')"
    python(f"import sys, timm, timm_rope_vit; {push}", f"local-dir:{folder}", env=env)
    logits, _ = json.loads(python(LOAD, "hf-hub:me/own", env=env))
    assert_close(torch.tensor(logits), model(torch.ones(1, 3, 16, 20)))


@pytest.fixture
def push(hub, folder, cli, monkeypatch):
    """Push in this process, with a client that knows only the local server."""

    def run(*flags, token=TOKEN):
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr("timm_rope_vit.hub.push.get_token", lambda: token)
        monkeypatch.setattr("timm_rope_vit.hub.push.HfApi", partial(HfApi, endpoint=hub.url, token=token))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        return cli("push", folder, "me/drinks", *flags)

    return run


def test_a_folder_pushed_later_gets_a_card_that_names_its_repository(hub, push):
    assert push("--public")[0] == 0
    assert hub.private == {"me/drinks": False}
    card = hub.files["me/drinks", "README.md"].decode()
    assert "hf-hub:me/drinks" in card
    assert "local-dir:" not in card


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # huggingface_hub's, which only pytest shows
@pytest.mark.parametrize("fault", ["no Hugging Face token", "may not write", "failed", "is public", "already holds"])
def test_a_failed_push_is_one_line_and_loses_nothing(hub, push, folder, fault):
    hub.drops_commits = fault == "failed"
    if fault in ("is public", "already holds"):
        hub.private["me/drinks"] = fault == "already holds"
        hub.files["me/drinks", "README.md"] = b"mine"
    before = contents(folder), dict(hub.files)
    code, _, err = push(token={"no Hugging Face token": None, "may not write": "hf_read_only"}.get(fault, TOKEN))
    (line,) = err.splitlines()
    assert (code, fault in line) == (1, True)
    assert (contents(folder), hub.files) == before


def test_a_token_that_cannot_create_writes_to_a_repository_that_exists(hub, push, folder):
    hub.may_create = False
    assert "may not write" in push()[2]
    hub.private["me/drinks"] = True
    assert push()[0] == 0
    assert hub.files["me/drinks", "model.safetensors"] == (folder / "model.safetensors").read_bytes()


def test_a_rejected_card_gives_its_reason_and_a_retry_with_the_same_flags(hub, push):
    hub.card_error = '"base_model" is not a valid model id'
    _, _, err = push("--public", "--overwrite")
    assert hub.card_error in err
    assert shlex.split(err.split("`")[-2])[3:] == ["me/drinks", "--public", "--overwrite"]


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_truncated_file_never_replaces_a_good_one(hub, push, folder, name):
    assert push()[0] == 0
    before = dict(hub.files)
    (folder / name).write_bytes((folder / name).read_bytes()[:-100])
    code, _, err = push("--overwrite")
    assert (code, "damaged" in err, hub.files) == (1, True, before)


@pytest.mark.parametrize("format", ["timm", pytest.param("onnx", marks=pytest.mark.ci)])
def test_another_format_replaces_the_pushed_one_whole(format, hub, push, folder, cli, tmp_path):
    assert push()[0] == 0
    assert cli("export", tmp_path / "run", folder, "--format", format, "--overwrite")[0] == 0
    assert push("--overwrite")[0] == 0
    assert {name for _, name in hub.files} == set(contents(folder))
    assert hub.files["me/drinks", "config.json"] == (folder / "config.json").read_bytes()
    assert (b"hf-hub:me/drinks" in hub.files["me/drinks", "README.md"]) == (format == "timm")
