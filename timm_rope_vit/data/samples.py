"""Images that Pillow would clip, truncate or scramble: those with more than 8 bits, or with a fourth band."""

from dataclasses import dataclass
from typing import IO

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_DEPTHS = range(8, 65, 2)  # sensors have an even number of bits
_HOT_PIXEL_SHARE = 1e-4


@dataclass(frozen=True)
class Samples:
    """An image's values as they are stored."""

    values: np.ndarray  # (height, width, bands): grey, RGB, or four bands
    alpha: np.ndarray | None = None  # (height, width)
    is_premultiplied: bool = False
    is_min_white: bool = False
    orientation: int = 1
    profile: bytes | None = None

    def _check_scale(self) -> None:
        """A picture needs one, though a mask does not."""
        darkest, brightest = self.values.min(), self.values.max()
        if not darkest >= 0 or (self.values.dtype.kind == "f" and brightest > 1):
            raise ValueError(f"values from {darkest:g} to {brightest:g} have no fixed scale; save it with 8 or 16 bits")

    @property
    def has_fourth_band(self) -> bool:
        return self.values.shape[2] == 4

    def white_level(self) -> int | None:
        """The top of the depth that holds all but a few hot pixels. None where the type alone fixes the scale."""
        self._check_scale()
        if self.values.dtype.kind == "f" or self.values.itemsize == 1:
            return None
        rank = self.values.size - 1 - int(self.values.size * _HOT_PIXEL_SHARE)
        return _top_of_depth(np.partition(self.values, rank, axis=None)[rank])

    def to_image(self, white_level: int | None, keep_fourth_band: bool) -> Image.Image:
        """The image in 8 bits. A fourth band lies in the place of alpha."""
        self._check_scale()
        values = self.values if keep_fourth_band else self.values[..., :3]
        levels = _to_8_bits(values, white_level or self.white_level())
        if self.is_min_white:
            levels = 255 - levels
        bands = [Image.fromarray(band) for band in np.moveaxis(levels, 2, 0)]
        if self.alpha is None:
            return Image.merge({1: "L", 3: "RGB", 4: "RGBA"}[len(bands)], bands)
        alpha = Image.fromarray(_to_8_bits(self.alpha, _top_of_depth(self.alpha.max())))
        mode = "LA" if len(bands) == 1 else "RGBA"
        stored_mode = mode.replace("A", "a") if self.is_premultiplied else mode
        return Image.merge(stored_mode, [*bands, alpha]).convert(mode)


def tiff_page(stream: IO[bytes]) -> tifffile.TiffPage | None:
    """The first page, not yet decoded, if this is a TIFF that Pillow would not read as it is."""
    signature = stream.read(4)
    stream.seek(0)
    if signature not in _TIFF_SIGNATURES:
        return None
    page = tifffile.TiffFile(stream).pages.first
    is_grey_or_rgb = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
    return page if is_grey_or_rgb and (page.bitspersample > 8 or page.extrasamples) else None


def from_tiff(page: tifffile.TiffPage) -> Samples:
    bands = page.samplesperpixel
    last = page.extrasamples[-1] if page.extrasamples else None
    has_alpha = bands in (2, 4) and last in (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
    if bands not in (1, 3, 4) and not has_alpha:
        raise ValueError(f"it has {bands} bands; save one, three or four of them")
    stored = page.asarray(squeeze=False)  # (bands if planar, depth, height, width, bands if not)
    values = np.concatenate(list(stored[:, 0]), axis=2)
    if bands == 4 and has_alpha:  # most programs declare any fourth band as alpha, infrared too
        has_alpha = _looks_like_alpha(values[..., 3])
    return Samples(
        values[..., :-1] if has_alpha else values,
        values[..., -1] if has_alpha else None,
        is_premultiplied=last == EXTRASAMPLE.ASSOCALPHA,
        is_min_white=page.photometric == PHOTOMETRIC.MINISWHITE,
        orientation=page.tags.valueof(ExifTags.Base.Orientation, 1),
        profile=page.tags.valueof(ExifTags.Base.InterColorProfile),
    )


def from_pillow(image: Image.Image, stream: IO[bytes] | None = None) -> Samples | None:
    """The samples of an image that has more than 8 bits, and None for any other."""
    if stream is not None and image.format == "PNG" and ";16" in str(image.tile):  # type: ignore[attr-defined]
        stream.seek(0)
        values = np.atleast_3d(imagecodecs.png_decode(stream.read()))  # Pillow drops the low byte of a colour
    elif image.mode.startswith(("I", "F")):
        values = np.atleast_3d(np.asarray(image))
    else:
        return None
    has_alpha = values.shape[2] in (2, 4)
    return Samples(
        values[..., :-1] if has_alpha else values,
        values[..., -1] if has_alpha else None,
        orientation=image.getexif().get(ExifTags.Base.Orientation, 1),
        profile=image.info.get("icc_profile"),
    )


def _looks_like_alpha(band: np.ndarray) -> bool:
    """Transparency leaves most pixels either clear or as opaque as any, whereas a measurement varies."""
    return bool(np.mean((band == 0) | (band == band.max())) > 0.5)


def _top_of_depth(value: float) -> int:
    return next(2**bits - 1 for bits in _DEPTHS if value < 2**bits)


def _to_8_bits(values: np.ndarray, white_level: int | None) -> np.ndarray:
    type_top = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
    white = min(type_top, white_level or type_top)
    return np.rint(values.astype(np.float32) * np.float32(255 / white)).clip(max=255).astype(np.uint8)
