"""Read an image file as a viewer would show it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps

MAX_PIXELS = 120_000_000  # about 0.5 GB once decoded
MAX_ASPECT = 1000  # preprocessing enlarges the shorter side, and the longer one with it


class UnreadableImageError(ValueError):
    """One image cannot be used; the others may be."""

    def __init__(self, file: object, reason: str) -> None:
        super().__init__(f"{file}: {reason}")
        self.file, self.reason = file, reason


def read_image(file: str | Path | IO[bytes], channels: int) -> Image.Image:
    """An upright 8-bit image in grey, RGB or RGBA. Without an alpha channel, transparency becomes white."""
    if channels not in (1, 3, 4):
        raise ValueError(f"An image file has 1, 3 or 4 channels, but the model takes {channels}. Call it from Python.")
    with opened(file) as stored:
        return as_shown(stored, channels)


@contextmanager
def opened(file: str | Path | IO[bytes]) -> Iterator[Image.Image]:
    """The image as it is stored, if within the limits. A failure to decode it in the block is reported too."""
    try:
        # Given a path, Pillow maps the file into memory, and scrambles a grey TIFF that lies on its side.
        with Path(file).open("rb") if isinstance(file, str | Path) else file as stream:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our own limit follows
                image = Image.open(stream)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if max(image.size) > MAX_ASPECT * min(image.size):
                raise ValueError(f"one side is over {MAX_ASPECT:,} times the other; crop it")
            yield image
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(file, f"more than {MAX_PIXELS:,} pixels. Scale it down first.") from error
    except Image.UnidentifiedImageError as error:
        raise UnreadableImageError(file, "not an image in a format that Pillow reads.") from error
    except (OSError, SyntaxError, ValueError) as error:  # Pillow reports some broken files as the last two
        reason = getattr(error, "strerror", None) or error
        raise UnreadableImageError(file, f"not a usable image ({reason}).") from error


def as_shown(stored: Image.Image, channels: int) -> Image.Image:
    image = ImageOps.exif_transpose(stored)
    if image.mode.startswith(("I", "F")):  # deep grey, which `convert` would clip rather than scale
        image = _to_8_bits(image, getattr(stored, "tag_v2", {}))
    if image.has_transparency_data and channels != 4:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert({1: "L", 3: "RGB", 4: "RGBA"}[channels])


def _to_8_bits(image: Image.Image, tiff_tags: dict[int, tuple[int, ...] | int]) -> Image.Image:
    """Pillow leaves a TIFF's depth, sign and polarity to the caller. Other formats come as unsigned 16 bits."""
    (bits,) = np.ravel(tiff_tags.get(ExifTags.Base.BitsPerSample, 16))[:1].tolist()
    is_signed = tiff_tags.get(ExifTags.Base.SampleFormat) == (2,)
    pixels = np.asarray(image)
    if image.mode == "I" and not is_signed:
        pixels = pixels.view(np.uint32)
    darkest, brightest = pixels.min().item(), pixels.max().item()
    white = 1 if image.mode == "F" else 2 ** (bits - is_signed) - 1
    if image.mode == "I" and bits == 32 and brightest < 2**24:
        # Over the full range this would be black. Libraries store 8-bit and 16-bit pictures so, without scaling.
        white = 255 if brightest <= 255 else 65535
    if not (darkest >= 0 and brightest <= white):
        raise ValueError(f"values from {darkest:g} to {brightest:g} have no fixed scale; save it with 8 or 16 bits")
    levels = np.rint(pixels.astype(np.float32) * np.float32(255 / white)).astype(np.uint8)
    is_min_white = tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    grey = Image.fromarray(255 - levels if is_min_white else levels)
    if "transparency" in image.info:  # a PNG may name one level as transparent
        grey.putalpha(Image.fromarray(pixels != image.info["transparency"]))
    return grey
