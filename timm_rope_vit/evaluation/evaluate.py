"""Score a classifier on the labelled images that it has not seen."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ..data.images import UnreadableImageError
from ..data.labelled import Sample, image_id
from ..data.matching import match_classes
from ..data.source.reading import listed
from ..data.threads import in_threads
from ..hub.card import Score
from ..hub.pixels import adopt_white_level
from ..hub.tasks import class_names, task_of
from ..inference.running import outputs_of_samples
from ..models.timm_api import TimmModel
from .scores import Scores, score


@dataclass(frozen=True)
class Evaluation:
    scores: Scores
    names: list[str]  # of the model's outputs
    remarks: list[str]  # sentences on what the score leaves out, or cannot vouch for
    seen_images: int | None  # among those given; None if the model does not record its own
    is_held_out: bool  # false if the model has seen every image

    def for_card(self, dataset: str, split: str) -> Score | None:
        return self.scores.for_card(dataset, split, remarks=self.remarks) if self.is_held_out else None


def evaluate(model: TimmModel, samples: Sequence[Sample], seen: Collection[str], batch_size: int = 32) -> Evaluation:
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
    unseen = _unseen(known, seen) if seen else known
    seen_images = len(known) - len(unseen) if seen else None
    if seen_images is None:
        remarks.append(
            "The model does not record its training images. The score holds only if these are not among them."
        )
    elif not unseen:
        remarks.append("The model was trained on all of these images, so the score says nothing of new ones.")
    elif seen_images:
        remarks.append(f"The model was trained on {seen_images:,} of the images, which the score leaves out.")

    chosen = unseen or known
    adopt_white_level(model, (sample.file for sample in chosen))
    scores = score(outputs_of_samples(model, chosen, "Scoring", batch_size), output_of)
    if unreadable := len(chosen) - len(scores.answers):
        remarks.append(f"The score leaves out {unreadable:,} images that cannot be read.")
    if absent := len(names) - len(scores.classes):
        remarks.append(f"There are no images of {absent:,} of the model's {len(names):,} classes.")
    return Evaluation(scores, class_names(model, descriptive=True) or names, remarks, seen_images, bool(unseen))


def _unseen(samples: Sequence[Sample], seen: Collection[str]) -> list[Sample]:
    def is_seen(sample: Sample) -> bool:
        try:
            return image_id(sample.file) in seen
        except UnreadableImageError:  # scoring reports it
            return False

    return [sample for sample, job in in_threads(is_seen, samples, "Comparing") if not job.result()]
