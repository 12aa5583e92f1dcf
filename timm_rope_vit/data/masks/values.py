"""What stands for a class in a user's masks. In a map of pixels, each value or colour is one number, its key."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageCms, ImageColor

UNPAINTED = 255  # in a map of classes, so there are at most this many
TRANSPARENT = -1  # in a map of keys
DEEP = 1 << 24  # a key is 0xRRGGBB, or this plus a value above 255
_GREY = 0x010101
_LEAST_CONTRAST = 30  # in RGB, between colours that can be told apart


class MaskValue(NamedTuple):
    """A grey or index mask has only values, an RGB one only colours, and one with a palette has both."""

    value: int | None
    colour: str | None = None  # as "#rrggbb"

    @classmethod
    def parse(cls, text: str) -> "MaskValue":
        """From "255", "128,0,0", "#800000" or "maroon"."""
        if text.isdecimal():
            return cls(int(text))
        try:
            channels = ImageColor.getrgb(f"rgb({text.strip('()[] ')})" if "," in text and "rgb" not in text else text)
            return cls(None, f"#{bytes(channels[:3]).hex()}")
        except ValueError as error:
            raise ValueError(f"{text!r} is neither a value, such as 255, nor a colour, such as 128,0,0.") from error

    @classmethod
    def of_key(cls, key: int, index: int | None = None) -> "MaskValue":
        """`index` is the colour's place in a palette."""
        if key >= DEEP:
            return cls(key - DEEP)
        return cls(key // _GREY) if key % _GREY == 0 and index in (None, key // _GREY) else cls(index, f"#{key:06x}")

    @property
    def key(self) -> int:
        return int(self.colour[1:], 16) if self.colour else int(keys_of_values(np.array(self.value)))

    def __str__(self) -> str:
        return self.colour or str(self.value)

    def is_meant_by(self, other: "MaskValue") -> bool:
        return self.key == other.key or (other.value is not None and self.value == other.value)


def keys_of_values(values: np.ndarray) -> np.ndarray:
    values = values.astype(np.int32)
    return np.select([values < 0, values < 256], [TRANSPARENT, values * _GREY], values + DEEP).astype(np.int32)


def keys_of_colours(colours: np.ndarray) -> np.ndarray:
    """(..., 3) -> (...)"""
    return colours @ np.array([1 << 16, 1 << 8, 1], np.int32)


def colours_of_keys(keys: Sequence[int] | np.ndarray) -> np.ndarray:
    """(...) -> (..., 3)"""
    return np.asarray(keys, np.int64)[..., None] >> [16, 8, 0] & 255


def distances(keys: Sequence[int] | np.ndarray, others: Sequence[int] | np.ndarray) -> np.ndarray:
    """(keys, others), in RGB."""
    ours, theirs = (torch.from_numpy(colours_of_keys(own)).double() for own in (keys, others))
    return torch.cdist(ours, theirs).numpy()


def shown_colours(values: Sequence[MaskValue]) -> np.ndarray:
    """(classes, 3), for a picture: the masks' own colours if they can be told apart, and otherwise ours."""
    keys = [value.key for value in values]
    contrast = (distances(keys, keys) + _LEAST_CONTRAST * np.eye(len(keys))).min()
    if any(value.colour for value in values) and contrast >= _LEAST_CONTRAST:
        return colours_of_keys(keys).astype(np.uint8)
    # Each is the colour of a coarse grid that lies farthest from those before it, by a measure close to the eye's.
    grid = (np.indices((7, 7, 7)).reshape(3, 1, -1).T * 42.5).astype(np.uint8)
    to_lab = ImageCms.buildTransform(ImageCms.createProfile("sRGB"), ImageCms.createProfile("LAB"), "RGB", "LAB")
    lab = np.stack([np.asarray(band, float)[:, 0] for band in to_lab.apply(Image.fromarray(grid)).split()], axis=1)
    chosen, gaps = [0], np.full(len(lab), np.inf)
    while len(chosen) < len(values):
        gaps = np.minimum(gaps, np.linalg.norm(lab - lab[chosen[-1]], axis=1))
        chosen.append(int(gaps.argmax()))
    return grid[chosen, 0]
