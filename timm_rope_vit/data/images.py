"""Read an image file as a viewer would show it."""

import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO

import pi_heif
from PIL import ExifTags, Image

from .profiles import to_srgb
from .samples import Samples, from_pillow, from_tiff, tiff_page

MAX_PIXELS = 120_000_000  # about 0.5 GB once decoded
MAX_ASPECT = 1000  # preprocessing enlarges the shorter side, and the longer one with it
MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # by the number of channels
_NOT_PICTURES = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")  # Pillow recognises these, but needs help to decode them
TO_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

ImageFile = str | Path | IO[bytes]
Stored = Image.Image | Samples


class UnreadableImageError(ValueError):
    """One image cannot be used; the others may be."""

    def __init__(self, file: object, reason: str) -> None:
        super().__init__(f"{file}: {reason}")
        self.file, self.reason = file, reason


def read_image(file: ImageFile, channels: int = 3, white_level: int | None = None) -> Image.Image:
    """An upright 8-bit image in sRGB, as every command sees it.

    Args:
        file: A path, or a binary stream.
        channels: 1, 3 or 4. The fourth is a TIFF's fourth band or else alpha; with fewer, transparency becomes white.
        white_level: The value that is white in an image of more than 8 bits, such as 4095. It should be one for a
            whole data set. None takes the top of the smallest depth that holds this image.
    """
    if channels not in MODES:
        raise ValueError(f"An image file has 1, 3 or 4 channels, but the model takes {channels}. Call it from Python.")
    with opened(file) as stored:
        return as_shown(stored, channels, white_level)


def white_level_of(files: Iterable[ImageFile]) -> int | None:
    """One scale for all images of more than 8 bits, or None without any. Of the others, only the header is read."""
    levels = []
    for file in files:
        with suppress(UnreadableImageError), opened(file) as stored:  # whoever reads it next reports that
            if isinstance(stored, Samples) and (level := stored.white_level()):
                levels.append(level)
    return max(levels, default=None)


def pixel_count(file: ImageFile) -> int:
    with opened(file) as stored:
        return math.prod(stored_size(stored))


def stored_size(stored: Stored) -> tuple[int, ...]:
    """(width, height), before any turning."""
    return stored.values.shape[1::-1] if isinstance(stored, Samples) else stored.size


@contextmanager
def opened(file: ImageFile) -> Iterator[Stored]:
    """The image as it is stored, if within the limits. A failure to decode it in the block is reported too."""
    try:
        # Given a path, Pillow maps the file into memory, and scrambles a grey TIFF that lies on its side.
        with Path(file).open("rb") if isinstance(file, str | Path) else file as stream:
            yield _open(stream)
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(file, f"more than {MAX_PIXELS:,} pixels. Scale it down first.") from error
    except Image.UnidentifiedImageError as error:
        raise UnreadableImageError(file, "not an image in a format that we read.") from error
    except MemoryError:
        raise
    except Exception as error:  # a decoder raises whatever the damage happens to cause
        reason = getattr(error, "strerror", None) or error
        raise UnreadableImageError(file, f"not a usable image ({reason}).") from error


def as_shown(stored: Stored, channels: int, white_level: int | None = None) -> Image.Image:
    if isinstance(stored, Image.Image):
        stored = from_pillow(stored) or stored  # an image from memory may be deep too
    if isinstance(stored, Samples):
        image = stored.to_image(white_level, keep_fourth_band=channels == 4)
        orientation, profile = stored.orientation, stored.profile
    else:
        stored.load()  # this turns a TIFF upright, and removes its tag
        image = stored
        orientation, profile = stored.getexif().get(ExifTags.Base.Orientation, 1), stored.info.get("icc_profile")
    if isinstance(profile, bytes):
        image = to_srgb(image, profile)
    if orientation in TO_UPRIGHT:
        image = image.transpose(TO_UPRIGHT[orientation])
    if image.has_transparency_data and channels != 4:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    shown = image.convert(MODES[channels])
    shown.info = {}  # all of it has been applied, and must not be applied again to a saved copy
    return shown


@cache
def image_suffixes() -> frozenset[str]:
    _register_heic()
    formats = Image.registered_extensions()
    return frozenset(suffix for suffix, name in formats.items() if name in Image.OPEN and name not in _NOT_PICTURES)


def _open(stream: IO[bytes]) -> Stored:
    if (page := tiff_page(stream)) is not None:
        _check_size(page.imagewidth, page.imagelength * page.imagedepth)
        return from_tiff(page)
    _register_heic()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our own limit follows
        image = Image.open(stream)
    _check_size(*image.size)
    return from_pillow(image, stream) or image


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise ValueError(f"one side is over {MAX_ASPECT:,} times the other; crop it")


@cache
def _register_heic() -> None:
    """On first use, since importing this package should leave Pillow as it was."""
    pi_heif.register_heif_opener()
