"""How a segmenter's masks overlap the painted ones, and the figures that follow from that."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import stats

from ..data.labelled import Sample
from ..data.masks.paints import UNPAINTED
from ..hub.card import Score

_WORST_IMAGES, _PICTURE_SIDE = 12, 480


class ImageOverlap(NamedTuple):
    sample: Sample
    counts: np.ndarray  # (3, classes): the pixels that were painted as each, those that were guessed, and both

    @property
    def mean_iou(self) -> float:
        """Over the classes that are painted in it, so that a speck of another does not rank it."""
        return _mean_iou(self.counts[:, self.counts[0] > 0])


class Shown(NamedTuple):
    """An image, with small copies of its two maps of classes."""

    overlap: ImageOverlap
    painted: np.ndarray
    guessed: np.ndarray


class ClassOverlap(NamedTuple):
    output: int
    pixels: int
    guesses: int
    right: int

    @property
    def iou(self) -> float:
        return 100 * self.right / (self.pixels + self.guesses - self.right)


class Overlaps:
    """Figures in percent, over the painted pixels of all images together. Only the worst images keep their maps."""

    def __init__(self, num_classes: int) -> None:
        self.num_classes = num_classes
        self.images: list[ImageOverlap] = []
        self.worst: list[Shown] = []

    def add(self, sample: Sample, painted: np.ndarray, guessed: np.ndarray) -> None:
        is_scored = painted != UNPAINTED
        if not is_scored.any():
            return
        kinds = painted[is_scored], guessed[is_scored], painted[painted == guessed]
        overlap = ImageOverlap(sample, np.stack([np.bincount(kind, minlength=self.num_classes) for kind in kinds]))
        self.images.append(overlap)
        candidates = [*self.worst, Shown(overlap, _small(painted), _small(guessed))]
        self.worst = sorted(candidates, key=lambda shown: shown.overlap.mean_iou)[:_WORST_IMAGES]

    @property
    def counts(self) -> np.ndarray:
        return np.sum([image.counts for image in self.images], axis=0)

    @property
    def mean_iou(self) -> float:
        return _mean_iou(self.counts)

    @property
    def pixel_accuracy(self) -> float:
        pixels, _, right = self.counts.sum(axis=1)
        return 100 * float(right / pixels)

    @property
    def classes(self) -> list[ClassOverlap]:
        """Those that were painted or guessed, the weakest first."""
        figures = (ClassOverlap(output, *counts) for output, counts in enumerate(self.counts.T.tolist()))
        return sorted((own for own in figures if own.pixels or own.guesses), key=lambda own: own.iou)

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% interval of `mean_iou`, by the jackknife over unrelated images. A bootstrap of few is too narrow."""
        groups: defaultdict[str, list[np.ndarray]] = defaultdict(list)
        for sample, counts in self.images:
            groups[sample.group or sample.file].append(counts)
        if len(groups) < 2:
            return None
        total, freedom = self.counts, len(groups) - 1
        without_each = [_mean_iou(total - np.sum(own, axis=0)) for own in groups.values()]
        radius = float(stats.t.ppf(0.975, freedom) * np.sqrt(freedom * np.var(without_each)))
        return max(self.mean_iou - radius, 0.0), min(self.mean_iou + radius, 100.0)

    def in_words(self) -> str:
        interval = self.interval
        spread = (
            f"The 95% interval is {interval[0]:.1f} to {interval[1]:.1f}" if interval else "One scene gives no interval"
        )
        return f"{spread}, and {self.pixel_accuracy:.1f}% of the painted pixels are right."

    def for_card(self, dataset: str, split: str, remarks: Iterable[str] = ()) -> Score:
        images = f"on {len(self.images):,} {split} images of {dataset}, which chose nothing."
        return Score("mIoU", self.mean_iou, dataset, " ".join([images, self.in_words(), *remarks]))


def _mean_iou(counts: np.ndarray) -> float:
    pixels, guesses, right = counts
    unions = pixels + guesses - right
    return 100 * float(np.mean(right[unions > 0] / unions[unions > 0]))


def _small(classes: np.ndarray) -> np.ndarray:
    image = Image.fromarray(classes)
    image.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE), Image.Resampling.NEAREST, reducing_gap=None)
    return np.asarray(image)
