"""95% intervals, in percent, of a score that lies between 0 and 1."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

Interval = tuple[float, float]
_TAIL = 0.025


def wilson_interval(right: int, count: int) -> Interval:
    """For unrelated images."""
    low, high = stats.binomtest(right, count).proportion_ci(method="wilson")
    return 100 * float(low), 100 * float(high)


def grouped_interval(
    score: float, without_each: Sequence[float] | np.ndarray, sizes: Sequence[int] | np.ndarray, most: float
) -> Interval:
    """Korn and Graubard's interval, for images that are right or wrong in groups. There must be two or more.

    It is Clopper and Pearson's, for as many unrelated trials as would vary alike, less a share for how little a few
    groups show of their own spread.

    Args:
        without_each: The score with each group left out, whose spread is the jackknife's variance.
        sizes: Each group's weight in the score. One that outweighs the rest leaves fewer degrees of freedom.
        most: The trials that the images are worth at best.
    """
    groups, weights = len(sizes), np.asarray(sizes, float)
    variance = (groups - 1) * float(np.var(without_each))
    effective_groups = weights.sum() ** 2 / np.square(weights).sum()
    if 0 < score < 1:
        trials = min(score * (1 - score) / max(variance, 1e-12), most)
        trials *= (stats.norm.ppf(_TAIL) / stats.t.ppf(_TAIL, max(effective_groups - 1, 0.5))) ** 2
    else:
        trials = effective_groups
    right, wrong = score * max(trials, 1), (1 - score) * max(trials, 1)
    low = stats.beta.ppf(_TAIL, right, wrong + 1) if right else 0.0
    high = stats.beta.ppf(1 - _TAIL, right + 1, wrong) if wrong else 1.0
    return 100 * float(low), 100 * float(high)
