"""Files of earlier releases, such as the models of all six families that the first one saved with their outputs."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
import timm
import torch
from support import ROOT, TINY, gradients, small
from timm.models._hub import save_for_hf
from torch.testing import assert_close

from timm_rope_vit import evaluate, predict, set_attention_backend
from timm_rope_vit.data.dataset import open_prepared
from timm_rope_vit.hub.folder import model_arguments


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("backend", ["auto", "math"])
def test_the_logits_and_gradients_are_the_same(name, backend):
    set_attention_backend(backend)
    folder = ROOT / "tests/frozen/format1" / name
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    parameters = [parameter for _, parameter in sorted(model.named_parameters())]
    saved = {key: torch.tensor(values) for key, values in json.loads((folder / "outputs.json").read_text()).items()}
    for height, width in [(5, 6), (19, 26), (101, 107)]:
        logits = model(torch.arange(2.0 * 3 * height * width).sin().view(2, 3, height, width))
        norms = torch.stack([gradient.norm() for gradient in gradients(logits, parameters)])
        assert_close(logits, saved[f"logits {height}x{width}"], rtol=0, atol=1e-5)
        assert_close(norms, saved[f"gradient norms {height}x{width}"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["vit", "swin"])
def test_a_folder_saved_by_the_first_release_gives_the_same_logits(name):
    folder = ROOT / "tests/frozen" / name
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    images = torch.arange(3 * 19 * 26.0).sin().view(1, 3, 19, 26)
    assert_close(model(images)[0], torch.tensor(json.loads((folder / "logits.json").read_text())))


def test_a_saved_model_reads_its_text_as_it_was_read_when_it_was_saved(tmp_path):
    x = torch.randn(1, 3, 16, 16)
    off, on = small("vit_rope_axial_tiny", abs_pos="false"), small("vit_rope_axial_tiny", abs_pos=True)
    save_for_hf(off, tmp_path / "now", safe_serialization=True)
    save_for_hf(on, tmp_path / "format 1", safe_serialization=True)
    config = json.loads((tmp_path / "format 1/config.json").read_text())
    config["model_args"]["abs_pos"] = "false"  # which was true
    (tmp_path / "format 1/config.json").write_text(json.dumps(config))
    for model, folder in ((off, "now"), (on, "format 1")):
        for _ in range(2):
            reloaded = timm.create_model(f"local-dir:{tmp_path / folder}", pretrained=True).eval()
            assert torch.equal(reloaded(x), model(x))
            assert model_arguments(reloaded)["abs_pos"] == (model is on)
            save_for_hf(reloaded, tmp_path / folder, safe_serialization=True)


@pytest.mark.parametrize("task", ["classifier", "segmenter"])
def test_the_folders_of_format_3_open_with_the_same_outputs(task, tmp_path, monkeypatch):
    """That release prepared each data set, fitted its model, and gave these results."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/frozen/format3" / task, tmp_path / task))
    saved = json.loads(Path("results.json").read_text())
    (result,) = predict("model", "photo.tif")
    assert result.classes == [pytest.approx(own, abs=1e-5) for own in saved["classes"]]
    scores = evaluate("model", "data")
    assert (scores.score, scores.images) == (pytest.approx(saved["score"]), saved["images"])
    with pytest.raises(ValueError, match="trained on all"):
        evaluate("model", "data/train")
    assert sorted(Counter(row.group for row in open_prepared(Path("data")).rows).values()) == saved["groups"]
