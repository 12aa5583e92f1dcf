"""The commands, `prepare` and a card's code see the same picture, and it is the right one."""

import json
import re
import shutil
import struct
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageCms
from support import ROOT, fit_run, photos, preprocess, small
from torch.testing import assert_close

from timm_rope_vit import export, read_image
from timm_rope_vit.formats.notes import write_note
from timm_rope_vit.hub.usage import TaskCard, onnx_usage, timm_usage
from timm_rope_vit.inference.transforms import eval_transform

BANDS = np.random.default_rng(0).integers(40, 216, (6, 8, 4), np.uint8)
RGB = BANDS[..., :3]
ON_ITS_SIDE = [(274, "H", 1, 6, True)]
PROPHOTO = [0.7347, 0.2653, 1, 0.1596, 0.8404, 1, 0.0366, 0.0001, 1]
PROPHOTO_PROFILE = imagecodecs.cms_profile("rgb", whitepoint=[0.3457, 0.3585, 1], primaries=PROPHOTO, gamma=1.8)


def deep(levels, white):
    return np.rint(levels * (white / 255)).astype(np.uint16)


def in_prophoto(srgb):
    """From the two spaces' definitions, through XYZ under D50."""
    linear = np.where(srgb <= 10, srgb / 255 / 12.92, ((srgb / 255 + 0.055) / 1.055) ** 2.4)
    to_xyz = np.array([[0.43607, 0.38506, 0.14308], [0.22250, 0.71688, 0.06062], [0.01393, 0.09710, 0.71417]])
    from_xyz = np.array([[1.34594, -0.25561, -0.05111], [-0.54460, 1.50817, 0.02054], [0, 0, 1.21181]])
    return np.rint(255 * (linear @ (from_xyz @ to_xyz).T) ** (1 / 1.8)).astype(np.uint8)


def tiff(pixels, photometric="rgb", **options):
    return lambda file: tifffile.imwrite(file, pixels, photometric=photometric, **options)


# How a file is written, and the bands that it shows.
FILES = {
    "12 bits in 16.tif": (tiff(deep(RGB[..., 0], 4095), "minisblack"), RGB[..., [0, 0, 0]]),
    "12 bits in 16, colour.tif": (tiff(deep(RGB, 4095), compression="lzw"), RGB),
    "12 bits in 16, colour.png": (lambda file: imagecodecs.imwrite(file, deep(RGB, 4095), codec="png"), RGB),
    "planar.tif": (tiff(deep(RGB, 65535).transpose(2, 0, 1), planarconfig="separate"), RGB),
    "on its side.tif": (tiff(np.rot90(RGB), extratags=ON_ITS_SIDE), RGB),
    "deep on its side.tif": (tiff(np.rot90(deep(RGB, 65535)), extratags=ON_ITS_SIDE), RGB),
    "grey on its side.tif": (tiff(np.rot90(RGB[..., 0]), "minisblack", extratags=ON_ITS_SIDE), RGB[..., [0, 0, 0]]),
    "fourth band.tif": (tiff(BANDS, extrasamples=["unspecified"]), BANDS),
    "fourth band called alpha.tif": (tiff(deep(BANDS, 65535), extrasamples=["unassalpha"]), BANDS),
    "opaque alpha.tif": (tiff(np.dstack([RGB, np.full((6, 8), 255, np.uint8)]), extrasamples=["unassalpha"]), RGB),
    "prophoto.png": (lambda file: Image.fromarray(in_prophoto(RGB)).save(file, icc_profile=PROPHOTO_PROFILE), RGB),
}


@pytest.mark.parametrize("channels", [3, 4])
@pytest.mark.parametrize("name", FILES)
def test_a_file_is_read_rightly(name, channels):
    write, bands = FILES[name]
    write(name)
    pixels = np.asarray(read_image(name, channels), int)
    shared = min(channels, bands.shape[2])
    assert np.abs(pixels[..., :shared] - bands[..., :shared]).max() <= (4 if "prophoto" in name else 0)


@pytest.mark.parametrize("name", ["12 bits in 16.tif", "on its side.tif", "opaque alpha.tif"])
def test_a_cards_code_reads_ordinary_files_alike(name):
    FILES[name][0](name)
    model = small("vit_rope_axial_tiny")
    write_note(model.pretrained_cfg, "white_level", 4095)
    exec(re.sub(r"^(model|transform) = .*", "", timm_usage(model, TaskCard(), "", "").code, flags=re.M), names := {})
    assert np.array_equal(names["read_image"](name), read_image(name, 3, 4095))


def test_four_grey_bands_are_four_channels_and_five_are_refused():
    tifffile.imwrite("4.tif", deep(BANDS, 65535), photometric="minisblack", planarconfig="contig")
    assert np.array_equal(read_image("4.tif", 4), BANDS)
    tifffile.imwrite("5.tif", np.dstack([BANDS, RGB[..., 0]]), photometric="minisblack", planarconfig="contig")
    with pytest.raises(ValueError, match="5 bands"):
        read_image("5.tif")


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("crop_pct", [1.15, 1.3])
def test_the_onnx_cards_code_pads_as_predict_does(mode, crop_pct):
    model = small("vit_rope_axial_tiny")
    config = {"input_size": (3, 32, 32), "crop_mode": mode, "crop_pct": crop_pct, "interpolation": "bicubic"}
    model.pretrained_cfg.update(config := config | {"mean": (0.4,) * 3, "std": (0.3,) * 3})
    write_note(model.pretrained_cfg, "white_level", 16383)
    tiff(deep(RGB[..., 0], 4095), "minisblack")("photo.jpg")
    code = onnx_usage(model, TaskCard(), config, "").code
    exec(re.sub(r"^(session|config|\(outputs,\)) = .*|^print.*", "", code, flags=re.M), names := {"config": config})
    pixels = torch.from_numpy(names["pixels"]).movedim(2, 0).float()
    assert_close(pixels, preprocess(model, "photo.jpg", eval_transform(model)), rtol=0, atol=1e-4)


def test_a_phones_heic_comes_upright():
    pixels = np.asarray(read_image(ROOT / "tests/frozen/phone.heic"), int)  # stored with red above blue
    assert pixels.shape == (96, 64, 3)
    assert np.abs(pixels[48, [8, 56]] - [(40, 40, 200), (200, 40, 40)]).max() < 8


def test_a_profile_of_srgb_or_a_damaged_one_changes_nothing():
    for profile in (ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), b"no profile"):
        Image.fromarray(RGB).save("a.png", icc_profile=profile)
        assert np.array_equal(read_image("a.png"), RGB)


def test_a_mistyped_exif_tag_does_not_cost_the_image():
    """The orientation, and then a resolution that is stored as text."""
    tags = struct.pack("<H HHII HHI4s I", 2, 274, 3, 1, 6, 282, 2, 4, b"abc\0", 0)
    Image.fromarray(np.rot90(RGB)).save("a.png", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)
    assert np.array_equal(read_image("a.png"), RGB)


def microscopy(root):
    """12-bit images. The dim ones would fit in 8 bits, and look like the bright ones on a scale of their own."""
    noise = np.random.default_rng(0)
    for name, level in (("dim", 200), ("bright", 3200)):
        Path(root, name).mkdir(parents=True)
        for index in range(6):
            pixels = noise.normal(level, level / 20, (128, 128)).astype(np.uint16)
            pixels[0, 0] = 65535  # a hot pixel
            tifffile.imwrite(f"{root}/{name}/{index}.tif", pixels)


def test_one_scale_serves_the_data_set_and_then_its_model(prepared, cli, tmp_path):
    microscopy("photos")
    assert "4,095 is white" in prepared()
    for name, level in (("dim", 200), ("bright", 3200)):
        medians = [np.median(Image.open(file)) for file in Path("data").glob(f"*/{name}/*")]
        assert medians == pytest.approx([255 * level / 4095] * 6, abs=1)
    fit_run(tmp_path / "run.pth.tar", "data")
    assert cli("export", "run.pth.tar", "model")[0] == 0
    (result,) = json.loads(cli("predict", "model", "photos/dim/0.tif", "--json")[1])
    assert result["classes"][0]["label"] == "dim"

    exec(re.search(r"```python\n(.*?)```", Path("model/README.md").read_text(), re.DOTALL)[1], names := {})
    probability = names["predict"]("photos/dim/0.tif").softmax(dim=1).max().item()
    assert probability == pytest.approx(result["classes"][0]["probability"], abs=1e-5)


def test_a_model_without_a_scale_takes_that_of_the_commands_images(prepared, cli):
    microscopy("photos")
    prepared()
    export(small("vit_rope_axial_tiny"), "model")
    vectors = []
    for files in (
        ["photos/dim/0.tif", "photos/bright/0.tif"],
        [*Path("data").glob("*/dim/0-*"), *Path("data").glob("*/bright/0-*")],
    ):
        assert cli("embed", "model", *files, "--out", "v.npz", "--overwrite")[0] == 0
        vectors.append(np.load("v.npz")["embeddings"])
    assert np.array_equal(*vectors)


def test_a_folder_in_which_nothing_can_be_read_is_an_error(refused, cli):
    export(small("vit_rope_axial_tiny"), "model")
    for name in "ab":
        Path("photos", name).mkdir(parents=True)
        Path("photos", name, "0.heic").write_bytes((ROOT / "tests/frozen/phone.heic").read_bytes()[:300])
    assert "Skipped 2: not a" in refused()
    assert cli("predict", "model", "photos")[0] == cli("embed", "model", "photos", "--out", "v.npz")[0] == 1
    shutil.rmtree("photos/a")
    Path("photos/b/0.heic").rename("photos/b/0.raw16")
    assert "There are no images" in refused()


@pytest.mark.parametrize(("low", "high", "spot"), [(30_000, 30_600, 30_600), (100, 1000, 65_535)])
def test_a_narrow_range_keeps_its_grey_levels(prepared, low, high, spot):
    draw = np.random.default_rng(0)
    for index in range(8):
        pixels = draw.integers(low, high, (64, 64)).astype(np.uint16)
        pixels[:6, :6] = spot if index == 0 else high
        Path("photos", "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(f"photos/{'ab'[index % 2]}/{index}.tif", pixels)
    prepared()
    assert all(len(np.unique(Image.open(file))) > 200 for file in Path("data").glob("*/*/*"))


@pytest.mark.parametrize(("dtype", "nodata"), [("u2", 65535), ("i2", -9999), ("f4", np.nan)])
def test_nodata_counts_for_nothing(dtype, nodata):
    whole = (300 + 3 * RGB.astype(int)).astype(dtype)
    padded = np.concatenate([whole, np.full_like(whole, nodata)])
    tifffile.imwrite("field.tif", padded, photometric="rgb", extratags=[(42113, "s", 0, str(nodata), True)])
    assert np.array_equal(np.asarray(read_image("field.tif"))[:6], read_image(whole))


@pytest.mark.parametrize("kind", ["imagej", "ome"])
def test_channels_as_pages_are_channels_and_a_stack_is_refused(kind):
    tifffile.imwrite(
        "a.tif", RGB.transpose(2, 0, 1), photometric="minisblack", metadata={"axes": "CYX"}, **{kind: True}
    )
    assert np.array_equal(read_image("a.tif"), RGB)
    tifffile.imwrite("b.tif", np.zeros((10, 6, 8), np.uint8), metadata={"axes": "ZYX"}, **{kind: True})
    with pytest.raises(ValueError, match="a stack of 10 slices"):
        read_image("b.tif")


@pytest.mark.parametrize("name", ["0.dng", "0.NEF", "0.tif"])
def test_a_raw_files_preview_stops_prepare(refused, tmp_path, name):
    photos(tmp_path / "photos", "plain")
    tifffile.imwrite(f"photos/red/{name}", RGB, extratags=[(50706, "B", 4, (1, 4, 0, 0), True)] * (name != "0.NEF"))
    assert "raw file" in refused()


def test_heic_without_its_package_stops_with_the_line_to_install(refused, tmp_path, monkeypatch):
    shutil.copy(ROOT / "tests/frozen/phone.heic", photos(tmp_path / "photos", "plain") / "red")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert 'pip install ".[heic]"' in refused()
