import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from support import contents
from torch.testing import assert_close
from transformers_models import build, save

from timm_rope_vit.inference.embedding import principal_picture


@pytest.fixture
def pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    for index, size in enumerate([(16, 16), (24, 12), (16, 16)]):
        Image.effect_noise(size, 60).convert("RGB").save(f"photos/é{index}.png")
    return [f"photos/é{index}.png" for index in range(3)]


@pytest.mark.parametrize(
    ("case", "native", "vector"),
    [
        ("dinov2-bare", False, lambda model, x: model(x).pooler_output),
        ("dinov2-bare", True, lambda model, x: model(x).pooler_output),
        ("vit", False, lambda model, x: model.vit(x).last_hidden_state[:, 0]),
        ("clip-pair", False, lambda model, x: model.get_image_features(x).pooler_output),
    ],
)
def test_the_vectors_are_transformers_own(cli, tmp_path, pictures, case, native, vector):
    save(theirs := build(case), tmp_path / "model")
    code, _, err = cli("embed", "model", "gone.png", "photos", "--out", "vectors", "--native" if native else "--crop")
    assert (code, err.split(":")[0]) == (1, "gone.png")
    saved, processor = np.load("vectors.npz"), transformers.ViTImageProcessorPil(size=16, do_resize=not native)
    expected = [vector(theirs, processor(Image.open(file), return_tensors="pt").pixel_values) for file in pictures]
    assert saved["paths"].tolist() == pictures
    assert_close(torch.from_numpy(saved["embeddings"]), torch.cat(expected), rtol=0, atol=1e-4)


def test_nothing_is_overwritten_or_half_written(cli, tmp_path, pictures):
    save(build("dinov2-bare"), tmp_path / "model")
    assert "timm-rope-vit embed" in cli("predict", "model", "photos")[2]
    assert cli("embed", "model", "photos", "--out", "v.npz")[0] == 0
    assert "--overwrite" in cli("embed", "model", "photos", "--out", "v.npz")[2]
    assert "None of the images" in cli("embed", "model", "gone.png", "--out", "v.npz", "--overwrite")[2]
    assert len(np.load("v.npz")["paths"]) == 3


def test_dense_maps_are_transformers_own_at_each_images_size(cli, tmp_path, pictures):
    save(theirs := build("dinov2-bare"), tmp_path / "model")
    code, _, _ = cli("embed", "model", "gone.png", "photos", "--out", "maps", "--dense", "--picture")
    saved, processor = np.load("maps.npz"), transformers.ViTImageProcessorPil(do_resize=False)
    assert (code, saved["paths"].tolist()) == (1, pictures)
    for index, file in enumerate(pictures):
        x = processor(Image.open(file), return_tensors="pt").pixel_values
        grid = [side // theirs.config.patch_size for side in x.shape[2:]]
        expected = theirs(x).last_hidden_state[0, 1:].unflatten(0, grid)
        assert_close(torch.from_numpy(saved[f"features_{index}"]), expected, rtol=0, atol=1e-4)
        width, height = Image.open(f"maps-{index}.png").size
        assert (width * grid[0], max(width, height) >= 1024) == (height * grid[1], True)


@pytest.mark.parametrize("command", ["embed", "attention"])
def test_no_result_replaces_an_input(cli, tmp_path, pictures, command):
    save(build("dinov2-bare"), tmp_path / "model")
    (tmp_path / pictures[0]).rename("scan-0.png")
    before = contents(tmp_path)
    flags = ["--dense", "--picture", "--out", "scan.npz"] if command == "embed" else ["--out", "photos/../scan-0.png"]
    code, _, err = cli(command, "model", "scan-0.png", "--overwrite", *flags)
    assert (code, "is an input" in err, contents(tmp_path)) == (1, True, before)


def test_the_pictures_appear_with_the_maps_or_not_at_all(cli, tmp_path, pictures, monkeypatch):
    save(build("dinov2-bare"), tmp_path / "model")
    command = ["embed", "model", "photos", "--dense", "--picture", "--out", "out/maps", "--overwrite"]
    assert cli(*command)[0] == 0
    (tmp_path / pictures[0]).write_text("damaged")
    assert cli(*command)[0] == 1
    assert sorted(before := contents(tmp_path / "out")) == ["maps-0.png", "maps-1.png", "maps.npz"]

    drawn = iter([Image.new("RGB", (1, 1))])
    monkeypatch.setattr("timm_rope_vit.inference.embedding.enlarged", lambda _: next(drawn, None) or Image.open("gone"))
    assert (cli(*command)[0], contents(tmp_path / "out")) == (1, before)


def test_the_picture_shows_the_largest_difference_in_red():
    features = 0.01 * torch.randn(6, 8, 5)
    features[:, 4:, 3] += 1
    red = np.asarray(principal_picture(features))[..., 0].astype(int)
    assert np.abs(red[:, :4] - red[:, 4:]).min() > 200


def test_only_global_attention_limits_a_dense_images_size(cli, tmp_path, pictures, monkeypatch):
    monkeypatch.setattr("timm_rope_vit.inference.transforms.MAX_GLOBAL_PIXELS", 100)
    save(build("dinov2-bare"), tmp_path / "model")
    assert "timm-rope-vit distil" in cli("embed", "model", "photos", "--out", "maps", "--dense")[2]
    assert cli("convert", "model", "windowed", "--window-size", 4)[0] == 0
    assert cli("embed", "windowed", "photos", "--out", "maps", "--dense")[0] == 0
