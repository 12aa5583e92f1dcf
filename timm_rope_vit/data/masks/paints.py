"""What stands for each class in a user's masks, and which of a mask's colours are only strays."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from PIL import ImageColor
from scipy.spatial.distance import cdist

UNPAINTED = 255  # in a map of classes, so there are at most this many
TRANSPARENT = -1  # in a map of keys
_DEEP = 1 << 24  # a key is 0xRRGGBB, or this plus a value above 255
_GREY = 0x010101

_MIN_PIXELS = 32
_MIN_INNER_SHARE = 0.1  # of an area's pixels, which have only their own colour around them
_MIN_SHARE_OF_THIN = 0.02
_MAX_INDEX = 64  # a mask whose values lie below this counts its classes, and was never smoothed
_MAX_CLEAN_THIN = 8  # more thin colours come from smoothing or from JPEG
_MOST_VARIANTS = 2048
_ROUNDING = 2  # just over one level in every channel
_NEAR, _REACH = 24, 64  # distances in RGB: of one paint's variants, and of the strays that still count as it


class Paint(NamedTuple):
    """A grey or index mask has only values, an RGB one only colours, and one with a palette has both."""

    value: int | None
    colour: str | None  # as "#rrggbb"

    @property
    def key(self) -> int:
        """What its pixels hold in a map of keys."""
        if self.colour is not None:
            return int(self.colour[1:], 16)
        assert self.value is not None
        return int(keys_of_values(np.array(self.value)))

    def __str__(self) -> str:
        return self.colour or str(self.value)

    def is_meant_by(self, other: "Paint") -> bool:
        return self.key == other.key or (other.value is not None and self.value == other.value)


def parse_paint(text: str) -> Paint:
    """From "255", "128,0,0", "#800000" or "maroon"."""
    if text.isdecimal():
        return Paint(int(text), None)
    try:
        channels = ImageColor.getrgb(f"rgb({text.strip('()[] ')})" if "," in text and "rgb" not in text else text)
        return Paint(None, f"#{bytes(channels[:3]).hex()}")
    except ValueError as error:
        raise ValueError(f"{text!r} is neither a value, such as 255, nor a colour, such as 128,0,0.") from error


def keys_of_values(values: np.ndarray) -> np.ndarray:
    values = values.astype(np.int32)
    return np.select([values < 0, values < 256], [TRANSPARENT, values * _GREY], values + _DEEP).astype(np.int32)


def keys_of_colours(colours: np.ndarray) -> np.ndarray:
    """(..., 3) -> (...)"""
    return colours @ np.array([1 << 16, 1 << 8, 1], np.int32)


def paint_of(key: int, index: int | None = None) -> Paint:
    """`index` is the colour's place in a palette."""
    if key >= _DEEP:
        return Paint(key - _DEEP, None)
    if key % _GREY == 0 and index in (None, key // _GREY):
        return Paint(key // _GREY, None)
    return Paint(index, f"#{key:06x}")


class Census(NamedTuple):
    """How many pixels each key has, how many of those lie inside an area of it, and which keys' areas share a mask."""

    pixels: Counter[int]
    inner_pixels: Counter[int]
    companies: set[frozenset[int]]

    @classmethod
    def of(cls, keys: np.ndarray) -> "Census":
        centre = keys[1:-1, 1:-1]
        is_inner = np.ones(centre.shape, bool)
        for neighbour in (keys[:-2, 1:-1], keys[2:, 1:-1], keys[1:-1, :-2], keys[1:-1, 2:]):
            is_inner &= centre == neighbour
        inner_pixels = _counts(centre[is_inner])
        return cls(_counts(keys), inner_pixels, {frozenset(inner_pixels)})

    def add(self, other: "Census") -> None:
        self.pixels.update(other.pixels)
        self.inner_pixels.update(other.inner_pixels)
        self.companies.update(other.companies)


def meant_keys(census: Census, named: Collection[int]) -> list[int]:
    """The keys that someone painted, as opposed to those that smoothing or JPEG left. `named` ones always are."""
    pixels, inner_pixels, _ = census
    frequent = [key for key, count in pixels.most_common() if count >= _MIN_PIXELS]
    meant = [key for key in named if key in pixels]
    if _are_indices(frequent):
        return list(dict.fromkeys(meant + frequent))
    areas = [key for key in frequent if inner_pixels[key] >= _MIN_INNER_SHARE * pixels[key]]
    thin = pixels.keys() - set(areas)
    is_noisy, thin_pixels = len(thin) > _MAX_CLEAN_THIN, sum(pixels[key] for key in thin)
    for key in areas:
        is_variant = is_noisy and meant and _distances([key], meant).min() <= _NEAR
        if key not in meant and not is_variant and not any(_is_rounded(key, own, census) for own in meant):
            meant.append(key)
    lines = [key for key in frequent if key in thin and pixels[key] >= _MIN_SHARE_OF_THIN * thin_pixels]
    may_be_blends = is_noisy or len(lines) > 1
    for key in lines:
        if key not in meant and not (may_be_blends and meant and _blend_distance(key, meant) <= _NEAR):
            meant.append(key)
    for key in _scattered(pixels, _MIN_SHARE_OF_THIN * thin_pixels) if is_noisy and meant else ():
        if _blend_distance(key, meant) > _REACH:
            meant.append(key)
    return meant


def _scattered(pixels: Counter[int], least: float) -> list[int]:
    """The keys that have so many pixels with their variants. JPEG leaves no flat colour in a small shape."""
    keys, counts = zip(*pixels.most_common(_MOST_VARIANTS), strict=True)
    totals = (_distances(keys, keys) <= _NEAR) @ np.array(counts)
    return [key for key, total in zip(keys, totals, strict=True) if total >= max(least, _MIN_PIXELS)]


def _is_rounded(key: int, other: int, census: Census) -> bool:
    """Programs round differently, so grey is 127 in one mask and 128 in the next. Two classes would share a mask."""
    is_adjacent = _distances([key], [other]).item() < _ROUNDING
    return is_adjacent and not any({key, other} <= company for company in census.companies)


def classes_of(keys: np.ndarray, paints: Sequence[Paint], ignored: Sequence[Paint] = ()) -> np.ndarray:
    """A map of keys -> each pixel's place in `paints`. A stray takes the paint that it is near, or is unpainted."""
    known = [paint.key for paint in (*paints, *ignored)]
    found = np.unique(keys)
    distances = _distances(found, known)
    nearest = distances.argmin(axis=1)
    has_strays = not (_are_indices(known) or _are_indices(found[found != TRANSPARENT].tolist()))
    is_painted = (distances.min(axis=1) <= (_REACH if has_strays else 0)) & (found != TRANSPARENT)
    classes = np.where(is_painted & (nearest < len(paints)), nearest, UNPAINTED).astype(np.uint8)
    return classes[np.searchsorted(found, keys)]


def shown_colours(paints: Sequence[Paint]) -> np.ndarray:
    """(classes, 3), for a picture. Values get hues that lie far apart."""
    hues = (f"hsv({(210 + 137.5 * place) % 360}, 80%, 95%)" for place in range(len(paints)))
    has_colours = any(paint.colour for paint in paints)
    names = [f"#{paint.key:06x}" for paint in paints] if has_colours else hues
    return np.array([ImageColor.getrgb(name)[:3] for name in names], np.uint8)


def hex_colours(paints: Sequence[Paint]) -> list[str]:
    return [f"#{colour.tobytes().hex()}" for colour in shown_colours(paints)]


def _counts(keys: np.ndarray) -> Counter[int]:
    found, counts = np.unique(keys[keys != TRANSPARENT], return_counts=True)
    return Counter(dict(zip(found.tolist(), counts.tolist(), strict=True)))


def _are_indices(keys: Collection[int]) -> bool:
    values = (paint_of(key).value for key in keys)
    is_black_and_white = set(keys) == {0, 255 * _GREY}
    return not is_black_and_white and all(value is not None and not _MAX_INDEX <= value < 255 for value in values)


def _as_points(keys: Sequence[int] | np.ndarray) -> np.ndarray:
    """(keys, 3). A deep value lies far from every colour, and from every other value."""
    column = np.asarray(keys, np.int64)[:, None]
    return np.where(column >= _DEEP, column * 256.0, column >> [16, 8, 0] & 255)


def _distances(keys: Sequence[int] | np.ndarray, others: Sequence[int]) -> np.ndarray:
    return cdist(_as_points(keys), _as_points(others))


def _blend_distance(key: int, paints: Sequence[int]) -> float:
    """How far it lies from the nearest line between two of the paints."""
    point, ends = _as_points([key]), _as_points(paints)
    spans, offsets = ends[None] - ends[:, None], (point - ends)[:, None]  # (from, to, 3)
    along = ((offsets * spans).sum(axis=2) / np.square(spans).sum(axis=2).clip(min=1)).clip(0, 1)
    return float(np.linalg.norm(offsets - along[..., None] * spans, axis=2).min())
