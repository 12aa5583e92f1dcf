import numpy as np
import pytest
from PIL import ExifTags, Image

from timm_rope_vit.inference.images import read_image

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
