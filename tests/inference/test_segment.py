import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from painted import scene
from support import contents, small
from torchvision.transforms.functional import normalize, to_tensor

from timm_rope_vit import export, read_image
from timm_rope_vit.inference.segment import segment


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("new/more").mkdir(parents=True)
    for seed, name in enumerate(("a.jpg", "more/a.png")):
        scene(seed)[0].save(f"new/{name}")
    export(model := small("vit_relbias_tiny", pixel_head_chans=6, num_classes=3), "model", labels=["=1+1", "b", "c"])
    return model


@pytest.mark.parametrize("patch_size", [2, 4, 14, 16])
def test_bands_leave_no_seams(model, monkeypatch, patch_size):
    model = small("vit_relbias_tiny", pixel_head_chans=6, patch_size=patch_size, window_size=4)
    scene(0, (61, 203))[0].save("tall.png")
    monkeypatch.setattr("timm_rope_vit.inference.segment._BAND_VALUES", 1)
    image = normalize(to_tensor(read_image("tall.png")), model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    with torch.no_grad():
        model.head.bias -= model(image[None]).mean(dim=(0, 2, 3))  # so that every class occurs
        logits = model(image[None])[0]
    chosen = logits.gather(0, torch.from_numpy(segment(model, "tall.png")).long()[None])[0]
    assert (logits.amax(dim=0) - chosen).max() < 1e-4


def test_predict_writes_masks_overlays_and_areas(model, cli):
    code, out, _ = cli("predict", "model", "new", "--out", "out", "--overlay", "--areas", "--json")
    names = {"a.png", "a-overlay.jpg", "more/a.png", "more/a-overlay.jpg", "areas.csv"}
    assert (code, contents(Path("out")).keys()) == (0, names)
    counts = np.bincount(np.array(read_image("out/a.png", 1)).ravel(), minlength=3).tolist()
    assert [own["pixels"] for own in json.loads(out)[0]["classes"]] == counts
    rows = list(csv.reader(Path("out/areas.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert rows[1][:3] == ["new/a.jpg", "'=1+1", str(counts[0])]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["new", "--out", "new", "--overwrite"], "is an input"),
        (["new/a.jpg", "new/more/a.png", "--out", "out"], "would both become"),
        (["new/a.jpg", "--out", "new/more"], "--overwrite"),
        (["new", "--overlay"], "Add --out"),
    ],
)
def test_predict_refuses_before_it_writes(model, cli, arguments, words):
    before = contents(Path())
    code, _, err = cli("predict", "model", *arguments)
    assert (code, words in err, contents(Path()) == before) == (1, True, True), err


def test_a_damaged_photo_does_not_stop_the_others(model, cli):
    Path("new/0.jpg").write_bytes(b"\xff\xd8\xff")
    code, _, err = cli("predict", "model", "new", "--out", "out")
    assert (code, "0.jpg" in err, contents(Path("out")).keys()) == (1, True, {"a.png", "more/a.png"})
