"""The black and white levels by which a set of images with more than 8 bits is brought to 8."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

_DEPTHS = range(8, 65, 2)  # sensors have an even number of bits
_TAIL, _BULK = 0.001, 0.1  # shares of an image's pixels; the second also of a set's images


class Levels(NamedTuple):
    black: float
    white: float

    def as_options(self) -> dict[str, float]:
        """Under the names that `read_image` and the configs have."""
        black, white = (int(level) if float(level).is_integer() else level for level in self)
        return {"black_level": black, "white_level": white}


class Spread(NamedTuple):
    """Quantiles of one image's values."""

    darkest: float
    dark: float
    bright: float
    brightest: float
    is_fraction: bool  # floats between 0 and 1
    limit: float  # the most that its type holds

    @classmethod
    def of(cls, values: np.ndarray) -> "Spread":
        """`values` is flat and not empty. A saturated spot counts only if it is large."""
        is_float = values.dtype.kind == "f"
        limit = np.inf if is_float else np.iinfo(values.dtype).max
        unsaturated = values[values < limit]
        dark, bright = np.quantile(values, (_BULK, 1 - _BULK)).tolist()
        darkest, brightest = np.quantile(unsaturated if len(unsaturated) else values, (_TAIL, 1 - _TAIL)).tolist()
        return cls(darkest, dark, bright, brightest, bool(is_float and values.min() >= 0 and values.max() <= 1), limit)


def levels_of(spreads: Iterable[Spread | None], stretches_fractions: bool = False) -> Levels | None:
    """Levels that hold the bulk of every image, and the tails of most. None if no image needs any.

    Values that fill half of their depth keep its whole range, so that an ordinary picture keeps its look.
    """
    known = [spread for spread in spreads if spread]
    if not known:
        return None
    darkest, dark, bright, brightest, are_fractions, limits = map(np.array, zip(*known, strict=True))
    black = float(min(np.quantile(darkest, _BULK, method="higher"), dark.min()))
    white = float(max(np.quantile(brightest, 1 - _BULK, method="lower"), bright.max()))
    top = 1 if are_fractions.all() else min(top_of_depth(white), float(limits.max()))
    is_wide = black >= 0 and white - black >= top / 2
    if is_wide or white == black or (are_fractions.all() and not stretches_fractions):
        return Levels(0, top)
    return Levels(black, white)


def top_of_depth(value: float) -> int:
    return next((2**bits - 1 for bits in _DEPTHS if value < 2**bits), int(value))
