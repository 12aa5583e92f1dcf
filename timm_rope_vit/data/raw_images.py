"""Images that Pillow would clip, truncate or scramble: those with more than 8 bits, a fourth band or missing pixels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import IO

import numpy as np
from PIL import ExifTags, Image

from ..system.extras import explained_imports
from .levels import Levels, Spread, levels_of, top_of_depth

_SAMPLE = 2**20  # values of one image, on which its levels are found


@dataclass(frozen=True)
class RawImage:
    """An image's values as they are stored."""

    values: np.ndarray  # (height, width, bands): grey, RGB, or four bands
    alpha: np.ndarray | None = None  # (height, width)
    is_premultiplied: bool = False
    is_min_white: bool = False
    orientation: int = 1
    profile: bytes | None = None
    nodata: float | None = None

    @property
    def size(self) -> tuple[int, int]:
        return self.values.shape[1], self.values.shape[0]

    @property
    def has_fourth_band(self) -> bool:
        return self.values.shape[2] == 4

    @cached_property
    def missing(self) -> np.ndarray | None:
        """(height, width), true where nothing was measured. In 8 bits, one band may hold that value by chance."""
        is_float = self.values.dtype.kind == "f"
        if self.nodata is None and not is_float:
            return None
        needs_all = self.values.itemsize == 1
        missing = np.full(self.values.shape[:2], needs_all)
        for band in np.moveaxis(self.values, 2, 0):
            is_void = ~np.isfinite(band) | (band == self.nodata) if is_float else band == self.nodata
            (np.logical_and if needs_all else np.logical_or)(missing, is_void, out=missing)
        return missing

    @cached_property
    def spread(self) -> Spread | None:
        """None where the type alone fixes the scale, or nothing was measured."""
        if self.values.dtype == np.uint8:
            return None
        step = math.ceil(math.sqrt(self.values.size / _SAMPLE))
        sample = self.values[::step, ::step]
        measured = sample if self.missing is None else sample[~self.missing[::step, ::step]]
        return Spread.of(measured.ravel()) if measured.size else None

    def strips(self, rows: int, levels: Levels | None, keep_fourth_band: bool) -> Iterator[Image.Image]:
        """From the top down, in 8 bits, on these levels or its own. A fourth band lies in the place of alpha."""
        values = self.values if keep_fourth_band else self.values[..., :3]
        if levels is None or (values.dtype.kind == "f" and levels.black == 0 and self._is_fraction()):
            levels = levels_of([self.spread])
        opaque = 1 if self.alpha is None or self.alpha.dtype.kind == "f" else top_of_depth(self.alpha.max())
        for strip in (slice(top, top + rows) for top in range(0, len(values), rows)):
            pixels = _to_8_bits(values[strip], levels)
            if self.is_min_white:
                pixels = 255 - pixels
            if self.missing is not None:
                pixels[self.missing[strip]] = 0
            if self.alpha is None:
                yield Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
                continue
            bands = *np.moveaxis(pixels, 2, 0), _to_8_bits(self.alpha[strip], Levels(0, opaque))
            mode = "LA" if len(bands) == 2 else "RGBA"
            stored_mode = mode.replace("A", "a") if self.is_premultiplied else mode
            yield Image.merge(stored_mode, list(map(Image.fromarray, bands))).convert(mode)

    def _is_fraction(self) -> bool:
        return self.spread is not None and self.spread.is_fraction


def from_pillow(image: Image.Image, stream: IO[bytes] | None = None) -> RawImage | None:
    """The values of an image that has more than 8 bits, and None for any other."""
    if stream is not None and image.format == "PNG" and ";16" in str(image.tile):  # type: ignore[attr-defined]
        with explained_imports():
            import imagecodecs
        stream.seek(0)
        values = np.atleast_3d(imagecodecs.png_decode(stream.read()))  # Pillow drops the low byte of a colour
    elif image.mode.startswith(("I", "F")):
        values = np.atleast_3d(np.asarray(image))
    else:
        return None
    has_alpha = values.shape[2] in (2, 4)
    return RawImage(
        values[..., :-1] if has_alpha else values,
        values[..., -1] if has_alpha else None,
        orientation=image.getexif().get(ExifTags.Base.Orientation, 1),
        profile=image.info.get("icc_profile"),
    )


def from_array(array: np.ndarray) -> RawImage:
    values = np.atleast_3d(array)
    if array.ndim not in (2, 3) or values.shape[2] not in (1, 3, 4) or array.dtype.kind not in "uif":
        raise ValueError(f"an array must hold numbers, as (height, width, 1, 3 or 4 bands), not be {array.shape}")
    return RawImage(values)


def _to_8_bits(values: np.ndarray, levels: Levels | None) -> np.ndarray:
    if levels is None or values.dtype == np.uint8:
        return values.astype(np.uint8) if values.dtype == np.uint8 else np.zeros(values.shape, np.uint8)
    white = levels.white if values.dtype.kind == "f" else min(levels.white, np.iinfo(values.dtype).max)
    within = np.nan_to_num(values.astype(np.float32)).clip(levels.black, white)
    return np.rint((within - np.float32(levels.black)) * np.float32(255 / (white - levels.black))).astype(np.uint8)
