"""Read an image file as a viewer would show it."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image

from ..system.extras import explained_imports
from .errors import CAMERA_RAW, RefusedImageError, UnreadableImageError
from .levels import Levels, levels_of
from .profiles import to_srgb
from .raw_images import RawImage, from_array, from_pillow

MAX_PIXELS = 120_000_000  # about 0.5 GB once decoded
MAX_ASPECT = 1000  # preprocessing enlarges the shorter side, and the longer one with it
MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # by the number of channels
_STRIP_PIXELS = 2**21  # that are converted at once, since each step makes a copy
_NOT_PICTURES = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")  # Pillow recognises these, but needs help to decode them
_TO_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_RAW_SUFFIXES = (".arw", ".cr2", ".cr3", ".dng", ".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2", ".srw")

ImageSource = str | os.PathLike[str] | IO[bytes] | Image.Image | np.ndarray
Stored = Image.Image | RawImage


def read_image(
    file: ImageSource, channels: int = 3, white_level: float | None = None, black_level: float = 0
) -> Image.Image:
    """An upright 8-bit image in sRGB, as every command sees it.

    Args:
        file: A path, a binary stream, a Pillow image, or an array of (height, width) or (height, width, bands).
        channels: 1, 3 or 4. The fourth is a TIFF's fourth band or else alpha; with fewer, transparency becomes white.
        white_level: The value that is white in an image of more than 8 bits, such as 4095. It should be one for a
            whole data set. None finds both levels in this image.
        black_level: The value that is black there.
    """
    with opened(file) as stored:
        return as_shown(stored, channels, None if white_level is None else Levels(black_level, white_level))


def levels_among(files: Iterable[ImageSource], max_pixels: int = MAX_PIXELS) -> Levels | None:
    """One scale for all images of more than 8 bits, or None without any. Of the others, only the header is read."""
    spreads = []
    for file in files:
        with suppress(UnreadableImageError), opened(file, max_pixels) as stored:  # whoever reads it next reports that
            spreads.append(stored.spread if isinstance(stored, RawImage) else None)
    return levels_of(spreads)


@contextmanager
def opened(file: ImageSource, max_pixels: int = MAX_PIXELS) -> Iterator[Stored]:
    """The image as it is stored, if within the limits. A failure to decode it in the block is reported too."""
    name = "an image in memory" if isinstance(file, Image.Image | np.ndarray) else file
    try:
        if isinstance(file, Image.Image | np.ndarray):
            stored = from_array(file) if isinstance(file, np.ndarray) else from_pillow(file) or file
            _check_size(max_pixels, *stored.size)
            yield stored
            return
        # Given a path, Pillow maps the file into memory, and scrambles a grey TIFF that lies on its side.
        with Path(file).open("rb") if isinstance(file, str | os.PathLike) else file as stream, _allowing(max_pixels):
            yield _open(stream, file, max_pixels)
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(name, f"more than {max_pixels:,} pixels. Scale it down first.") from error
    except Image.UnidentifiedImageError as error:
        raise UnreadableImageError(name, "not an image in a format that we read.") from error
    except (ImportError, MemoryError, UnreadableImageError):
        raise
    except Exception as error:  # a decoder raises whatever the damage happens to cause
        reason = getattr(error, "strerror", None) or error
        raise UnreadableImageError(name, f"not a usable image ({reason}).") from error


def as_shown(stored: Stored, channels: int, levels: Levels | None = None) -> Image.Image:
    if channels not in MODES:
        raise ValueError(f"an image file has 1, 3 or 4 channels, but the model takes {channels}; call it from Python")
    if isinstance(stored, Image.Image):
        stored.load()  # this turns a TIFF upright, and removes its tag
    width, height = stored.size
    rows = math.ceil(_STRIP_PIXELS / width)
    tops = range(0, height, rows)
    if isinstance(stored, RawImage):
        strips, profile = stored.strips(rows, levels, keep_fourth_band=channels == 4), stored.profile
    else:
        strips = (stored.crop((0, top, width, min(top + rows, height))) for top in tops)
        profile = stored.info.get("icc_profile")
    shown = Image.new(MODES[channels], stored.size)  # with no tags, which must not be applied again to a saved copy
    for top, strip in zip(tops, strips, strict=True):
        if isinstance(profile, bytes):
            strip = to_srgb(strip, profile)
        if strip.has_transparency_data and channels != 4:
            strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))
        shown.paste(strip.convert(shown.mode), (0, top))
    return upright(shown, orientation_of(stored))


def orientation_of(stored: Stored) -> int:
    tag = stored.orientation if isinstance(stored, RawImage) else stored.getexif().get(ExifTags.Base.Orientation)
    return tag if tag in _TO_UPRIGHT else 1


def upright(image: Image.Image, orientation: int) -> Image.Image:
    return image if orientation == 1 else image.transpose(_TO_UPRIGHT[orientation])


def missing_pixels(stored: Stored) -> np.ndarray | None:
    """(height, width) and upright, true where nothing was measured. None for most images."""
    if not isinstance(stored, RawImage):
        return None
    if stored.missing is None or orientation_of(stored) == 1:
        return stored.missing
    return np.asarray(upright(Image.fromarray(stored.missing), orientation_of(stored)))


@cache
def image_suffixes() -> frozenset[str]:
    formats = Image.registered_extensions()
    known = [suffix for suffix, name in formats.items() if name in Image.OPEN and name not in _NOT_PICTURES]
    return frozenset([*known, ".heic", ".heif", ".hif", *_RAW_SUFFIXES])


def _open(stream: IO[bytes], file: object, max_pixels: int) -> Stored:
    if str(file).lower().endswith(_RAW_SUFFIXES):
        raise RefusedImageError(file, CAMERA_RAW)
    header = stream.read(32)
    stream.seek(0)
    with explained_imports():
        if header[:4] in _TIFF_SIGNATURES:
            from .tiffs import read_tiff

            if raw := read_tiff(stream, file, partial(_check_size, max_pixels)):
                return raw
        elif header[4:8] == b"ftyp" and header[8:12] in _HEIC_BRANDS and b"avif" not in header:
            import pillow_heif

            pillow_heif.register_heif_opener()
    image = Image.open(stream)
    _check_size(max_pixels, *image.size)
    return from_pillow(image, stream) or image


def _check_size(max_pixels: int, width: int, height: int) -> None:
    if width * height > max_pixels:
        raise Image.DecompressionBombError
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise ValueError(f"one side is over {MAX_ASPECT:,} times the other; crop it")


@contextmanager
def _allowing(max_pixels: int) -> Iterator[None]:
    """Raise Pillow's own limit for a moment, if ours lies above that at which it refuses. Only one thread may do so."""
    own = Image.MAX_IMAGE_PIXELS
    if own is None or max_pixels <= 2 * own:
        yield
        return
    Image.MAX_IMAGE_PIXELS = max_pixels
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = own
