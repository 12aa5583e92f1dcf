import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from timm_rope_vit.data.finding import find_images
from timm_rope_vit.data.images import read_image

GREY = np.arange(6 * 8, dtype=np.uint8).reshape(6, 8) * 5


def read_back(image, file, channels=3, **options):
    image.save(file, **options)
    return np.asarray(read_image(file, channels))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("mode", "suffix"), [("L", "png"), ("P", "gif"), ("LA", "png"), ("RGBA", "png"), ("CMYK", "tif")]
)
def test_every_mode_gives_the_same_pixels(tmp_path, mode, suffix, channels):
    pixels = read_back(Image.fromarray(GREY).convert(mode), tmp_path / f"image.{suffix}", channels)
    assert (np.atleast_3d(pixels) == GREY[..., None].repeat(channels, 2)).all()


@pytest.mark.parametrize(("dtype", "suffix"), [("<u2", "png"), ("<u2", "tif"), (">u2", "tif"), ("<u2", "pgm")])
def test_16_bits_are_scaled_not_clipped(tmp_path, dtype, suffix):
    deep = Image.fromarray((GREY.astype(np.uint16) * 257).astype(dtype))
    assert (read_back(deep, tmp_path / f"image.{suffix}", 1) == GREY).all()


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # shown turned a quarter clockwise
    assert (read_back(Image.fromarray(np.rot90(GREY)), tmp_path / "image.png", 1, exif=exif) == GREY).all()


def test_transparent_pixels_are_white(tmp_path):
    assert (read_back(Image.new("RGBA", (2, 2), (9, 9, 9, 0)), tmp_path / "image.png") == 255).all()


def test_a_huge_image_is_refused_from_its_header(tmp_path):
    (tmp_path / "huge.pgm").write_bytes(b"P5 12000 12000 255\n")
    with pytest.raises(ValueError, match="more than 120,000,000 pixels"):
        read_image(tmp_path / "huge.pgm", 3)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize(("orientation", "stored"), [(3, GREY[::-1, ::-1]), (5, GREY.T), (6, np.rot90(GREY))])
def test_a_grey_tiff_on_its_side_comes_upright(tmp_path, dtype, orientation, stored):
    pixels = stored.astype(dtype) * (np.iinfo(dtype).max // 255)
    tifffile.imwrite(tmp_path / "image.tif", pixels, extratags=[(274, "H", 1, orientation, True)])
    assert np.array_equal(read_image(tmp_path / "image.tif", 1), GREY)


@pytest.mark.parametrize(
    ("dtype", "white", "photometric"),
    [
        *((dtype, np.iinfo(dtype).max, "minisblack") for dtype in ("u4", "i4", ">i4", "i2")),
        *(("i4", white, "minisblack") for white in (255, 65535)),
        ("f4", 1.0, "minisblack"),
        *((dtype, white, "miniswhite") for dtype, white in (("u1", 255), ("u2", 65535), ("f4", 1.0))),
    ],
)
def test_a_tiff_is_read_by_its_depth_sign_and_polarity(tmp_path, dtype, white, photometric):
    levels = 255 - GREY if photometric == "miniswhite" else GREY
    tifffile.imwrite(tmp_path / "image.tif", (levels * (white / 255)).astype(dtype), photometric=photometric)
    assert np.array_equal(read_image(tmp_path / "image.tif", 1), GREY)


@pytest.mark.parametrize(("dtype", "black", "white"), [("f4", -3.5, 80.0), ("i2", -1000, 1550), ("u2", 30000, 30510)])
def test_any_range_is_read_by_its_levels(tmp_path, dtype, black, white):
    tifffile.imwrite(tmp_path / "image.tif", (black + GREY * ((white - black) / 255)).astype(dtype))
    assert np.array_equal(read_image(tmp_path / "image.tif", 1, white, black), GREY)
    assert np.abs(read_image(tmp_path / "image.tif", 1) - GREY * (255 / GREY.max())).max() <= 1


def test_a_transparent_level_of_a_16_bit_png_is_white(tmp_path):
    deep = Image.fromarray(GREY.astype(np.uint16) * 257)
    assert np.array_equal(read_back(deep, tmp_path / "a.png", 1, transparency=5 * 257), np.where(GREY == 5, 255, GREY))


def test_every_format_is_found_and_nothing_else(tmp_path):
    images = ["a.bmp", "b.JPG", "c.tif", "d.webp", "deep/e.gif", "no suffix"]
    others = [".hidden/f.png", "._b.JPG", "Thumbs.db", "__MACOSX/g.png", "notes.txt"]
    for name in images + others:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("no picture")
    for name in images:
        Image.fromarray(GREY).save(tmp_path / name, None if "." in name else "PNG")
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    (tmp_path / "gone.png").symlink_to(tmp_path / "nothing")
    skipped = {}
    assert list(find_images(tmp_path, skipped.__setitem__)) == [tmp_path / name for name in images]
    assert len(skipped) == len(others) + 2


@pytest.mark.parametrize(
    ("dtype", "bands", "options"),
    [
        (np.uint8, 3, {}),
        (np.uint8, 3, {"extratags": [(42113, "s", 0, "0", True)]}),
        (np.uint8, 4, {"extrasamples": [2]}),
        (np.uint16, 4, {"extrasamples": [1], "extratags": [(274, "H", 1, 6, True)]}),
        (np.float32, 3, {}),
    ],
)
def test_an_image_that_is_converted_in_strips_is_the_same(tmp_path, monkeypatch, dtype, bands, options):
    values = np.random.default_rng(0).integers(1, 200, (23, 10, bands)).astype(dtype)
    values[..., 3:] = 255
    values[5:9] = 0
    tifffile.imwrite(file := tmp_path / "image.tif", values, photometric="rgb", **options)
    whole = np.asarray(read_image(file))
    monkeypatch.setattr("timm_rope_vit.data.images._STRIP_PIXELS", 40)
    assert whole.std() > 10 and np.array_equal(read_image(file), whole)
