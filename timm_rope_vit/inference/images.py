"""Read an image file as a viewer would show it."""

import warnings
from pathlib import Path

from PIL import Image, ImageOps

MAX_PIXELS = 120_000_000  # about 0.5 GB once decoded


def read_image(file: str | Path, channels: int) -> Image.Image:
    """An upright 8-bit image in grey, RGB or RGBA. Without an alpha channel, transparency becomes white."""
    if channels not in (1, 3, 4):
        raise ValueError(f"An image file has 1, 3 or 4 channels, but the model takes {channels}. Call it from Python.")
    too_large = f"{file}: more than {MAX_PIXELS:,} pixels. Scale it down first."
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our own limit follows
            opened = Image.open(file)
        with opened:
            if opened.width * opened.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image = ImageOps.exif_transpose(opened)
    except Image.DecompressionBombError as error:
        raise ValueError(too_large) from error
    except (OSError, SyntaxError, ValueError) as error:  # Pillow reports some broken files as the last two
        raise ValueError(f"{file}: not a readable image ({getattr(error, 'strerror', None) or error}).") from error

    if image.mode == "F":
        raise ValueError(f"{file}: floating-point pixels have no fixed range. Save it with 8 or 16 bits.")
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip rather than scale
        image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    if image.has_transparency_data and channels != 4:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert({1: "L", 3: "RGB", 4: "RGBA"}[channels])
