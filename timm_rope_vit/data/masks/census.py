"""What one mask holds, and which colours were meant in masks that JPEG or smoothing has blurred."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from .files import Mask
from .values import DEEP, TRANSPARENT, colours_of_keys, distances

REACH = 64  # in RGB: a blurred pixel counts as the colour that is this near, and otherwise as unpainted
_NEAR = 24  # and this near, it is only a variant of that colour
_MIN_PIXELS, _MOST_COLOURS, _SAMPLE = 32, 2048, 100_000
_FLAT_SHARE, _SCATTERED_SHARE, _COMPACT_SHARE = 0.1, 0.02, 0.3
_MIN_EDGE_CONTRAST = 16


class Census(NamedTuple):
    pixels: Counter[int]  # of each key
    inner_pixels: Counter[int]  # those that have only their own key around them
    blends: set[int]  # keys that fill no area, and lie on an edge between the colours on its sides
    blobs: int  # keys that fill much of the box around them, as one object does
    indices: dict[int, int]
    names: dict[int, str]
    is_lossy: bool

    @classmethod
    def of(cls, mask: Mask) -> "Census":
        keys, places, counts = np.unique(mask.keys, return_inverse=True, return_counts=True)
        places, padded = places.reshape(mask.keys.shape), np.pad(mask.keys, 1, mode="edge")
        around = padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
        is_inner = np.logical_and.reduce([mask.keys == neighbour for neighbour in around])
        inner_counts = np.bincount(places[is_inner], minlength=len(keys))

        is_thin = (inner_counts < _FLAT_SHARE * counts) & (keys != TRANSPARENT) & (keys < DEEP)
        rows, columns = np.nonzero(is_thin[places])
        at = tuple(own[:: len(rows) // _SAMPLE + 1] for own in (rows, columns))
        own, sides = colours_of_keys(mask.keys[at]), colours_of_keys(np.stack([side[at] for side in around]))
        low, high = sides.min(axis=0), sides.max(axis=0)
        is_between = ((low < own) & (own < high) & (high - low >= _MIN_EDGE_CONTRAST)).any(axis=1)
        votes = np.bincount(places[at], 2 * is_between - 1, len(keys))

        boxes = ndimage.find_objects(places + 1) if len(keys) <= _MOST_COLOURS else []
        blobs = sum(count >= _COMPACT_SHARE * places[box].size for box, count in zip(boxes, counts, strict=False))
        pixels, inner_pixels = (
            Counter(dict(zip(keys.tolist(), own.tolist(), strict=True))) for own in (counts, inner_counts)
        )
        del pixels[TRANSPARENT]
        return cls(pixels, inner_pixels, set(keys[votes > 0].tolist()), blobs, *mask[1:])


def meant_keys(blurred: Sequence[Census], known: Sequence[int]) -> list[int]:
    """The colours that were painted in these masks, besides the `known` ones.

    One is meant if it fills areas and is no variant of a commoner one. JPEG leaves no flat colour in a small shape,
    so one is also meant if it is frequent with its variants, and is no blend of the others.
    """
    pixels, inner_pixels = Counter[int](), Counter[int]()
    for census in blurred:
        pixels.update(census.pixels)
        inner_pixels.update(census.inner_pixels)
    keys, counts = map(np.array, zip(*pixels.most_common(_MOST_COLOURS), strict=True))
    is_flat = np.array([inner_pixels[key] for key in keys.tolist()]) >= _FLAT_SHARE * counts
    meant = list(known)
    for key in keys[is_flat & (counts >= _MIN_PIXELS)].tolist():
        if not meant or distances([key], meant).min() > _NEAR:
            meant.append(key)
    with_variants = (distances(keys, keys) <= _NEAR) @ counts
    scattered = keys[with_variants >= max(_SCATTERED_SHARE * counts[~is_flat].sum(), _MIN_PIXELS)]
    while meant and len(scattered) and (gaps := _distances_from_blends(scattered, meant)).max() > REACH:
        # The farthest colour is JPEG's overshoot of the one that is commonest near it.
        is_near = distances(keys, scattered[[gaps.argmax()]])[:, 0] < REACH * 3 / 4
        meant.append(int(keys[(with_variants * is_near).argmax()]))
    return meant[len(known) :]


def _distances_from_blends(keys: np.ndarray, meant: Sequence[int]) -> np.ndarray:
    """How far each key lies from the nearest line between two of the meant colours."""
    gaps = np.full(len(keys), np.inf)
    for start in colours_of_keys(meant):
        spans, offsets = colours_of_keys(meant) - start, colours_of_keys(keys) - start  # (meant, 3), (keys, 3)
        along = (offsets @ spans.T / np.square(spans).sum(axis=1).clip(min=1)).clip(0, 1)
        gaps = np.minimum(gaps, np.linalg.norm(offsets[:, None] - along[..., None] * spans, axis=2).min(axis=1))
    return gaps
