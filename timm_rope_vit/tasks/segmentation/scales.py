"""Choose the scales at which a backbone sees the photos, from how well its patches could follow the painted shapes."""

from collections.abc import Sequence

import numpy as np

from ...data.masks.values import UNPAINTED
from ...models.arguments import PIXEL_HEAD_SCALES

_FOLLOWS_WELL, _FOLLOWS_POORLY = 0.9, 0.75  # the mIoU of patches that each have one class
_MAX_ENLARGED_PATCHES = 64_000  # in all images
_MIN_SHRUNK_PATCHES = 32  # along the longer side of a typical image
_MIN_PAINTED_SHARE = 0.5  # scribbles keep away from the outlines, so they do not show how fine those are
_SAMPLES_PER_SIDE = 7  # of a patch


def choose_scales(masks: Sequence[np.ndarray], patch: int) -> list[float]:
    """The finest scale that the shapes need and the time allows, and half of it for context."""
    pixels, side = sum(mask.size for mask in masks), np.median([max(mask.shape) for mask in masks])
    is_dense = sum(np.count_nonzero(mask != UNPAINTED) for mask in masks) >= _MIN_PAINTED_SHARE * pixels
    if is_dense and pixels * (2 / patch) ** 2 <= _MAX_ENLARGED_PATCHES and _best_miou(masks, patch) < _FOLLOWS_POORLY:
        return [1, 2]
    finest = 1.0
    while is_dense and finest / 4 in PIXEL_HEAD_SCALES:
        coarser = round(2 * patch / finest)
        if side / coarser < _MIN_SHRUNK_PATCHES or _best_miou(masks, coarser) < _FOLLOWS_WELL:
            break
        finest /= 2
    return [finest / 2, finest]


def _best_miou(masks: Sequence[np.ndarray], side: int) -> float:
    """If each square of this side had its commonest class."""
    step = max(side // _SAMPLES_PER_SIDE, 1)
    right, unions = np.zeros((2, UNPAINTED))
    for mask in masks:
        classes = mask[::step, ::step]
        rows, columns = np.nonzero(classes != UNPAINTED)
        squares = (rows * step // side) * (mask.shape[1] // side + 1) + columns * step // side
        counts = np.zeros((squares.max(initial=0) + 1, classes[rows, columns].max(initial=0) + 1), np.int32)
        np.add.at(counts, (squares, classes[rows, columns]), 1)
        painted, guessed = classes[rows, columns], counts.argmax(axis=1)[squares]
        right += np.bincount(painted[painted == guessed], minlength=UNPAINTED)
        unions += np.bincount(np.concatenate([painted, guessed[painted != guessed]]), minlength=UNPAINTED)
    return float(np.mean(right[unions > 0] / unions[unions > 0]))
