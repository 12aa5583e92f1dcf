import csv
import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from painted import scene
from PIL import Image
from support import contents, small
from torchvision.transforms.functional import normalize, to_tensor

from timm_rope_vit import export, predict, read_image


@pytest.fixture
def model(_in_a_new_folder):
    Path("new/more").mkdir(parents=True)
    for seed, name in enumerate(("a.jpg", "more/a.png")):
        scene(seed)[0].save(f"new/{name}")
    export(model := small("vit_relbias_tiny", pixel_head_chans=6, num_classes=3), "model", labels=["=1+1", "b", "c"])
    return model


def balanced_logits(model, file):
    image = normalize(to_tensor(read_image(file)), model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    with torch.no_grad():
        model.head.bias -= model(image[None]).mean(dim=(0, 2, 3))  # so that every class occurs
        return model(image[None])[0]


@pytest.mark.parametrize(
    ("patch_size", "scales"), [(2, []), (14, []), (14, [1, 2]), (4, [0.5, 1]), (2, [0.125, 0.25]), (3, [1])], ids=str
)
def test_bands_leave_no_seams(monkeypatch, patch_size, scales):
    model = small(
        "vit_relbias_tiny", pixel_head_chans=4, pixel_head_scales=scales, patch_size=patch_size, window_size=4
    )
    scene(0, (61, 403))[0].save("tall.png")
    monkeypatch.setattr("timm_rope_vit.tasks.segmentation.segment._BAND_VALUES", 1)
    logits, (result,) = balanced_logits(model, "tall.png"), predict(model, "tall.png", precision="float32")
    chosen = logits.gather(0, torch.from_numpy(result.mask).long()[None])[0]
    assert (logits.amax(dim=0) - chosen).max() < 1e-4


@pytest.mark.parametrize("scales", [[0.5, 1], [1, 2]], ids=str)
@pytest.mark.parametrize(("has_class_token", "most"), [(False, 0.005), (True, 0.025)])
def test_blocks_differ_from_one_pass_in_few_pixels(monkeypatch, scales, has_class_token, most):
    """A class token sees only its block, and random weights make far more of that than trained ones do."""
    options = {"pixel_head_chans": 4, "pixel_head_scales": scales, "window_size": 8, "coords": "index"}
    model = small("vit_relbias_tiny", **options, class_token=has_class_token)
    scene(0, (330, 290))[0].save("large.png")
    expected = balanced_logits(model, "large.png").argmax(dim=0).numpy()
    monkeypatch.setattr("timm_rope_vit.tasks.segmentation.segment.BLOCK_PIXELS", 260**2)
    (result,) = predict(model, "large.png", precision="float32")
    assert np.mean(result.mask != expected) < most


def test_objects_are_the_connected_regions(model, cli, monkeypatch):
    mask = np.zeros((50, 70), np.uint8)
    mask[2:5, 10:14], mask[5, 14], mask[30:40, 50:52], mask[20, 20] = 1, 1, 1, 2
    monkeypatch.setattr("timm_rope_vit.tasks.segmentation.predicting.segment", lambda *_: mask)
    cli("predict", "model", "new/a.jpg", "--out", "out", "--objects")
    assert Path("out/objects.csv").read_text(encoding="utf-8-sig").splitlines()[2:] == [
        "new/a.jpg,b,13,11.69,3.15,10,2,15,6",
        "new/a.jpg,b,20,50.5,34.5,50,30,52,40",
        "new/a.jpg,c,1,20.0,20.0,20,20,21,21",
    ]


def test_a_geotiffs_mask_keeps_its_place_and_its_missing_pixels(model):
    pixels = np.asarray(scene(0)[0], np.float32)
    pixels[:10] = -9999
    tags = [(33550, "d", 3, (0.5, 0.5, 0), True), (33922, "d", 6, (0, 0, 0, 4e5, 5e6, 0), True)]
    tifffile.imwrite("field.tif", pixels, photometric="rgb", extratags=[*tags, (42113, "s", 0, "-9999", True)])
    (result,) = predict("model", "field.tif", out="out")
    with tifffile.TiffFile("out/field.tif") as tiff:
        page = tiff.pages.first
        assert [page.tags.valueof(tag[0]) for tag in tags] == [tag[3] for tag in tags]
        assert np.array_equal(page.asarray() == int(page.tags.valueof(42113)), pixels[..., 0] == -9999)
    assert sum(own["pixels"] for own in result.classes) == 40 * 70


def test_overwrite_spares_painted_masks_and_other_photos(model, cli):
    Path("masks").mkdir()
    for file in ("masks/a.png", "new/a.png"):
        Image.new("L", (70, 50)).save(file)
    before = contents(Path())
    for out in ("masks", "new"):
        assert "is not replaced" in cli("predict", "model", "new/a.jpg", "--out", out, "--overwrite")[2]
    assert contents(Path()) == before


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
        (["new/a.jpg", "--out", "new/more"], "is not replaced"),
        (["new", "--overlay"], "Pass --out"),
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
