"""Score a classifier or a segmenter on the labelled images that it has not seen."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from tqdm import tqdm

from ..data.images import UnreadableImageError
from ..data.labelled import Sample, image_id
from ..data.masks.files import read_mask
from ..data.masks.legend import Legend
from ..data.matching import match_classes
from ..data.source.reading import listed
from ..data.threads import in_threads
from ..hub.card import Score
from ..hub.pixels import adopt_white_level
from ..hub.tasks import class_names, paints_of, task_of
from ..inference.running import outputs_of_samples
from ..inference.segment import segment
from ..models.timm_api import TimmModel
from ..models.vit import VisionTransformer
from .mask_classes import MaskClasses
from .overlaps import Overlaps
from .scores import Scores, score

Figures = TypeVar("Figures", Scores, Overlaps)


@dataclass(frozen=True)
class Evaluation(Generic[Figures]):
    scores: Figures
    names: list[str]  # of the model's outputs
    remarks: list[str]  # sentences on what the score leaves out, or cannot vouch for
    seen_images: int | None  # among those given; None if the model does not record its own
    is_held_out: bool  # false if the model has seen every image

    def for_card(self, dataset: str, split: str) -> Score | None:
        return self.scores.for_card(dataset, split, remarks=self.remarks) if self.is_held_out else None


class _Chosen(NamedTuple):
    samples: Sequence[Sample]
    remarks: list[str]
    seen_images: int | None
    is_held_out: bool


def evaluate(
    model: TimmModel, samples: Sequence[Sample], seen: Collection[str], batch_size: int = 32
) -> Evaluation[Scores]:
    """`seen` holds the ids of the images that the model was trained or tuned on, if they are known."""
    names = class_names(model)
    if (task := task_of(model)) != "classification":
        raise ValueError(f"evaluate scores one class for each image, but this model's task is {task}.")
    if names is None:
        raise ValueError("This model does not name its classes. Save it with `timm_rope_vit.export(..., labels=...)`.")
    labels = sorted({sample.label for sample in samples})
    output_of = match_classes(labels, names)
    if not output_of:
        raise ValueError(f"The images' classes ({listed(labels)}) are not the model's ({listed(names)}). Rename them.")

    known, remarks = [sample for sample in samples if sample.label in output_of], []
    if strangers := [label for label in labels if label not in output_of]:
        count = len(samples) - len(known)
        remarks.append(f"The score leaves out {count:,} images of classes that the model lacks: {listed(strangers)}.")
    chosen = _choose(known, seen)
    remarks += chosen.remarks
    adopt_white_level(model, (sample.file for sample in chosen.samples))
    scores = score(outputs_of_samples(model, chosen.samples, "Scoring", batch_size), output_of)
    if unreadable := len(chosen.samples) - len(scores.answers):
        remarks.append(f"The score leaves out {unreadable:,} images that cannot be read.")
    if absent := len(names) - len(scores.classes):
        remarks.append(f"There are no images of {absent:,} of the model's {len(names):,} classes.")
    shown_names = class_names(model, descriptive=True) or names
    return Evaluation(scores, shown_names, remarks, chosen.seen_images, chosen.is_held_out)


def evaluate_segmenter(
    model: VisionTransformer, samples: Sequence[Sample], seen: Collection[str], legend: Legend
) -> Evaluation[Overlaps]:
    """`legend` says what is known of the masks' paints. An image or a mask that cannot be used is an error."""
    paints = paints_of(model)
    names = class_names(model) or list(map(str, paints))
    mask_classes, overlaps = MaskClasses(legend, names, paints), Overlaps(len(names))
    chosen = _choose(samples, seen)
    adopt_white_level(model, (sample.file for sample in chosen.samples))
    for sample in tqdm(chosen.samples, "Scoring", unit="image", disable=None):
        targets = mask_classes(read_mask(sample.label, sample.file).keys)
        overlaps.add(sample, targets, segment(model, sample.file))
    remarks = chosen.remarks + mask_classes.remarks()
    if absent := sum(not own.pixels for own in overlaps.classes) + len(names) - len(overlaps.classes):
        remarks.append(f"The masks lack {absent:,} of the model's {len(names):,} classes.")
    return Evaluation(overlaps, names, remarks, chosen.seen_images, chosen.is_held_out)


def _choose(samples: Sequence[Sample], seen: Collection[str]) -> _Chosen:
    """The images that the model has not seen, or all if there are none."""
    if not seen:
        remark = "The model does not record its training images. The score holds only if these are not among them."
        return _Chosen(samples, [remark], None, True)
    unseen = _unseen(samples, seen)
    count = len(samples) - len(unseen)
    if not unseen:
        remark = "The model was trained on all of these images, so the score says nothing of new ones."
        return _Chosen(samples, [remark], count, False)
    remark = f"The model was trained on {count:,} of the images, which the score leaves out."
    return _Chosen(unseen, [remark] if count else [], count, True)


def _unseen(samples: Sequence[Sample], seen: Collection[str]) -> list[Sample]:
    def is_seen(sample: Sample) -> bool:
        try:
            return image_id(sample.file) in seen
        except UnreadableImageError:  # scoring reports it
            return False

    return [sample for sample, job in in_threads(is_seen, samples, "Comparing") if not job.result()]
