"""How a segmenter's masks overlap the painted ones, and the figures that follow from that."""

import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from tqdm import tqdm

from ...data.dataset import Dataset
from ...data.masks.mask_set import MaskSet
from ...data.masks.values import UNPAINTED, MaskValue
from ...data.prepared import image_id
from ...data.rows import Row
from ...hub.card import Provenance
from ...inference.running import Runner
from ...system.wording import listed
from ..evaluation import Evaluation, NoScoreError, Unseen, data_uri, unseen_among
from ..intervals import Interval, grouped_interval
from .card import colours_of, names_of, values_of
from .segment import read_photo, segment

HELD_OUT_MASKS = "held_out_masks.npz"  # by image id, the classes from a head that was fitted without that image
_CROSS_VALIDATED = (
    "The model was fitted on all of these images. So each is scored by cross-validation instead, with a head that was "
    "fitted briefly on the others."
)
_WORST_IMAGES, _PICTURE_SIDE, _SHOWN_PAIRS = 12, 480, 12
_MAX_STRANGE_SHARE, _NOTABLE_SHARE = 0.5, 0.001
_WRONG_COLOUR, _DIMMED = (255, 0, 90), 0.25
_MOST_TRIALS = 250  # that a group's pixels are worth, however alike the groups' scores happen to be


class ScoredImage(NamedTuple):
    row: Row
    totals: np.ndarray  # (3, classes): the pixels that were painted as each, those that were guessed, and both

    @property
    def miou(self) -> float:
        """Over the classes that are painted in it, so that a speck of another does not rank it."""
        return mean_iou(self.totals[:, self.totals[0] > 0])


class Shown(NamedTuple):
    """An image, with small copies of its two maps of classes."""

    image: ScoredImage
    painted: np.ndarray
    guessed: np.ndarray


class ClassFigures(NamedTuple):
    output: int
    pixels: int
    guesses: int
    right: int
    iou: float
    area_error: float | None  # of all images together, as a percentage of the painted area
    median_area_error: float | None  # the same without its sign, in the median image that has the class


@dataclass(frozen=True, kw_only=True)
class SegmenterEvaluation(Evaluation):
    """Figures over the painted pixels of all images together. Only the worst images keep their maps."""

    metric, heading, template = "mIoU", "The mIoU", "segmentation/page.html"

    each_image: list[ScoredImage] = field(repr=False)  # the worst first
    confusion: np.ndarray = field(repr=False)  # (painted, guessed)
    worst: list[Shown] = field(repr=False)
    colours: list[str] = field(repr=False)

    @property
    def images(self) -> int:
        return len(self.each_image)

    @property
    def score(self) -> float:
        return mean_iou(totals_of(self.confusion))

    miou = score

    @property
    def pixel_accuracy(self) -> float:
        return 100 * float(self.confusion.trace() / self.confusion.sum())

    @cached_property
    def interval(self) -> Interval | None:
        groups: defaultdict[str, Any] = defaultdict(int)
        for row, totals in self.each_image:
            groups[row.group] += totals
        if len(groups) < 2:
            return None
        without_each = [mean_iou(totals_of(self.confusion) - own) / 100 for own in groups.values()]
        sizes = [own[0].sum() for own in groups.values()]
        return grouped_interval(self.score / 100, without_each, sizes, _MOST_TRIALS * len(groups))

    @cached_property
    def classes(self) -> list[ClassFigures]:
        """Those that were painted or guessed, the weakest first."""
        figures = []
        for output, (pixels, guesses, right) in enumerate(totals_of(self.confusion).T.tolist()):
            areas = (totals[:2, output] for _, totals in self.each_image)
            errors = [100 * abs(guessed / painted - 1) for painted, guessed in areas if painted]
            area_errors = (100 * (guesses / pixels - 1), float(np.median(errors))) if pixels else (None, None)
            if pixels or guesses:
                iou = 100 * right / (pixels + guesses - right)
                figures.append(ClassFigures(output, pixels, guesses, right, iou, *area_errors))
        return sorted(figures, key=lambda own: own.iou)

    def pairs(self) -> list[tuple[int, int, float, int | None]]:
        """The worst confusions: the classes, the percentage of the first's pixels, and which of `worst` shows most."""
        shares = 100 * self.confusion / self.confusion.sum(axis=1, keepdims=True).clip(min=1)
        np.fill_diagonal(shares, 0)
        pairs, largest_first = [], sorted(np.argwhere(shares).tolist(), key=lambda at: -shares[at[0], at[1]])
        for painted, guessed in largest_first[:_SHOWN_PAIRS]:
            pixels = [np.sum((own.painted == painted) & (own.guessed == guessed)) for own in self.worst]
            pairs.append((painted, guessed, shares[painted, guessed], int(np.argmax(pixels)) if max(pixels) else None))
        return pairs

    def views(self, shown: Shown) -> list[str]:
        """The photo, its mask, the model's, and the photo with the wrong pixels marked."""
        photo = self.photo(shown.image.row, _PICTURE_SIDE).resize(shown.painted.shape[::-1])
        is_unscored = (shown.painted == UNPAINTED)[..., None]
        marked = np.asarray(photo.convert("L"))[..., None] * np.where(is_unscored, _DIMMED, 1.0)
        marked = np.where((shown.painted != shown.guessed)[..., None] & ~is_unscored, _WRONG_COLOUR, marked)
        masks = [Image.fromarray(own) for own in (shown.painted, shown.guessed)]
        for mask in masks:
            mask.putpalette(bytes.fromhex("".join(self.colours).replace("#", "")).ljust(3 * 256, b"\0"))
            mask.info["transparency"] = UNPAINTED
        return [data_uri(photo), *(data_uri(own, "png") for own in (*masks, Image.fromarray(marked.astype(np.uint8))))]

    def in_words(self) -> str:
        return f"{self.interval_in_words()}, and {self.pixel_accuracy:.1f}% of the painted pixels are right."

    def lines_by_class(self) -> list[str]:
        lines = ["Each class's IoU and the error of its area, the weakest first:"]
        for own in self.classes:
            error = "" if own.area_error is None else f"{own.area_error:+.1f}%"
            lines.append(f"  {own.iou:5.1f}  {error:>7}  {self.names[own.output]}")
        return lines

    def details(self) -> dict[str, Any]:
        return {
            "pixel_accuracy": self.pixel_accuracy,
            "classes": [{"name": self.names[own.output], **own._asdict()} for own in self.classes],
            "each_image": [{"image": own.row.name, "miou": own.miou} for own in self.each_image],
        }


def evaluate(runner: Runner, dataset: Dataset, provenance: Provenance) -> SegmenterEvaluation:
    """An image or a mask that cannot be used is an error, since each is dear."""
    assert dataset.masks is not None
    names, values = names_of(runner.model), values_of(runner.model)
    output_of = _outputs_of(dataset.masks, names, values)
    (rows, count_seen, remarks), held_out = _rows_to_score(dataset.rows, provenance)
    confusion, painted_pixels = np.zeros((len(names), len(names)), int), 0
    each_image, worst = list[ScoredImage](), list[Shown]()
    for row in tqdm(rows, "Scoring", unit="image", disable=None, leave=False):
        classes = dataset.masks.read(row)
        painted = output_of[classes]
        painted_pixels += int(np.count_nonzero(classes != UNPAINTED))
        if painted.min() == UNPAINTED:
            continue
        guessed = held_out[image_id(row.file)] if held_out else segment(runner, read_photo(runner, row.file))
        confusion += (own := confusion_of(painted, guessed, len(names)))
        each_image.append(image := ScoredImage(row, totals_of(own)))
        worst = sorted([*worst, Shown(image, _small(painted), _small(guessed))], key=lambda shown: shown.image.miou)
        del worst[_WORST_IMAGES:]

    strange_share = 1 - confusion.sum() / painted_pixels if painted_pixels else 1.0
    if strange_share > _MAX_STRANGE_SHARE:
        raise ValueError(
            f"{strange_share:.0%} of the masks' painted pixels have none of the model's values ({listed(values)}). "
            "Give `labels` a table with the model's name for each of theirs, or `ignore` those that mean nothing."
        )
    if strange_share >= _NOTABLE_SHARE:
        remarks.append(
            f"The score leaves out {strange_share:.1%} of the painted pixels, of classes that the model lacks."
        )
    present = np.flatnonzero(confusion.sum(axis=1))
    if len(present) == 1:
        raise NoScoreError(f"The masks to score hold only {names[present[0]]}, which gives no mIoU. Add some others.")
    if absent := len(names) - len(present):
        remarks.append(f"The masks lack {absent:,} of the model's {len(names):,} classes.")
    return SegmenterEvaluation(
        names=names,
        remarks=remarks,
        seen_images=count_seen,
        levels=runner.levels,
        each_image=sorted(each_image, key=lambda own: own.miou),
        confusion=confusion,
        worst=worst,
        colours=colours_of(runner.model),
    )


def confusion_of(painted: np.ndarray, guessed: np.ndarray, classes: int) -> np.ndarray:
    is_scored = (painted != UNPAINTED) & (guessed != UNPAINTED)
    pairs = painted[is_scored].astype(np.uint16) * np.uint16(classes) + guessed[is_scored]
    return np.bincount(pairs, minlength=classes**2).reshape(classes, classes)


def totals_of(confusion: Any) -> np.ndarray:
    return np.stack([confusion.sum(axis=1), confusion.sum(axis=0), confusion.diagonal()])


def mean_iou(totals: np.ndarray) -> float:
    pixels, guesses, right = totals
    unions = pixels + guesses - right
    return 100 * float(np.mean(right[unions > 0] / unions[unions > 0]))


def _rows_to_score(rows: Sequence[Row], provenance: Provenance) -> tuple[Unseen, Mapping[str, np.ndarray]]:
    """Those that the model has not seen. If there are none, those that `fit` cross-validated, with their guesses."""
    try:
        return unseen_among(rows, provenance.seen_images), {}
    except NoScoreError:
        content = provenance.local_files.get(HELD_OUT_MASKS)
        held_out = np.load(io.BytesIO(content), allow_pickle=False) if content else {}
        if not (validated := [row for row in rows if image_id(row.file) in held_out]):
            raise
    return Unseen(validated, len(rows), [_CROSS_VALIDATED]), held_out


def _outputs_of(masks: MaskSet, names: list[str], values: list[MaskValue]) -> np.ndarray:
    """For each class of the masks, the output that has its name, or else the one that was painted alike."""
    outputs = np.full(UNPAINTED + 1, UNPAINTED, np.uint8)
    for index, (name, value) in enumerate(zip(masks.names, masks.values, strict=True)):
        is_only_a_name = index > 0 and name in masks.class_of  # polygons have no values but those that we gave them
        alike = (output for output, own in enumerate(values) if own.is_meant_by(value) and not is_only_a_name)
        outputs[index] = names.index(name) if name in names else next(alike, UNPAINTED)
    return outputs


def _small(classes: np.ndarray) -> np.ndarray:
    image = Image.fromarray(classes)
    image.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE), Image.Resampling.NEAREST, reducing_gap=None)
    return np.asarray(image)
