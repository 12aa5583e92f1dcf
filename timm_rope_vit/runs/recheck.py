"""Score an exported model again, as `predict` would run it, and compare that with its run's score."""

import dataclasses
import io
import math
import random
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tqdm import tqdm

from ..data.labelled import Sample
from ..data.labels import unused_label
from ..data.matching import match_classes
from ..evaluation.scores import Answer, Scores, score
from ..hub.card import Provenance, Score
from ..hub.tasks import task_of
from ..inference.running import eval_transform, readable, run_on_files
from ..models.timm_api import TimmModel
from .checkpoints import Checkpoint
from .run_data import MissingDataError, RunData

SAMPLE_SIZE = 1000
_STANDARD_ERRORS = 3.3  # chance alone gives a larger gap once in a thousand exports
_TOLERATED_LEAK = 0.01  # large public data sets have a few duplicates across their splits
_PER_IMAGE: dict[str, Callable[[Answer], float]] = {
    "top1": lambda answer: 100.0 * (answer.guess == answer.target),
    "top5": lambda answer: 100.0 * (answer.rank < 5),
    "loss": lambda answer: answer.loss,
}
_CAUSES = (
    "a class folder was renamed, added or removed after training, or --labels is in another order (restore the "
    "folders, or pass the names as they were ordered in training); or train.py read the images differently, as it "
    "does those with an EXIF rotation, transparency or 16 bits (train on the output of `timm-rope-vit prepare`)"
)


def rechecked(model: TimmModel, checkpoint: Checkpoint, data: RunData, provenance: Provenance) -> Provenance:
    """`provenance` with the score that the card may state. Raises if the model does not earn the run's score."""
    claim, metric = checkpoint.score, checkpoint.metric
    if claim is None or not checkpoint.args.val_split:
        return without_score(provenance, "the checkpoint has none from validation images")
    try:
        validation = data.validation()
        can_read, reason = validation.has_encoded_images, "its images are not stored as files"
    except MissingDataError:
        can_read, reason = False, "its validation images were not found"
    chose = "the epoch" if checkpoint.was_chosen_by_score else "nothing"
    unchecked = f"on the validation images of {data.name}, which chose {chose}. It was not re-checked, since"
    if can_read:
        total = len(validation.dataset)
        indices = sorted(random.Random(0).sample(range(total), min(total, SAMPLE_SIZE)))
        is_held_out = data.count_trained_on(indices) <= _TOLERATED_LEAK * len(indices)
        if task_of(model) == "classification" and metric in _PER_IMAGE:
            gaps = _gaps(data)
            scores, check = _score_again(model, claim, metric, data, indices)
            stated = scores.for_card(data.name, "validation", chose, [check, *gaps])
        else:
            stated = Score(metric, claim, data.name, f"{unchecked} only single-label scores are.")
    else:
        if not data.has_separate_splits():
            return without_score(provenance, f"the run's could not be re-checked, since {reason}")
        is_held_out, stated = True, Score(metric, claim, data.name, f"{unchecked} {reason}.")
    if not is_held_out:
        return without_score(provenance, "the run was validated on images that it also trained on")
    if provenance.seen_images & data.image_ids("validation"):
        return without_score(provenance, "the model that the run began from had seen some of its validation images")
    return dataclasses.replace(provenance, score=stated)


def without_score(provenance: Provenance, reason: str) -> Provenance:
    return dataclasses.replace(provenance, summary=f"{provenance.summary} No score is stated: {reason}.")


def _gaps(data: RunData) -> list[str]:
    """What the score does not cover. train.py drops a folder that its class map misnames, and says nothing."""
    untrained, ignored = data.untrained_classes(), data.ignored_folders()
    if untrained and ignored:
        raise ValueError(
            f"The run never trained the class {untrained[0]!r}, and passed over the folder {ignored[0]!r}, so its "
            "score leaves them out and nothing was written. Correct the class map and save it without a byte-order "
            "mark, or run `timm-rope-vit prepare`; then train again. --no-check exports it anyway, with no score."
        )
    gaps = []
    if untrained:
        gaps.append(f"The run had no training images of {_some(untrained)}, so the score says nothing of that.")
    if ignored:
        gaps.append(f"The run and its score leave out the images of {_some(ignored)}.")
    for gap in gaps:
        warnings.warn(gap, stacklevel=2)
    return gaps


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def _score_again(
    model: TimmModel, claim: float, metric: str, data: RunData, indices: Sequence[int]
) -> tuple[Scores, str]:
    """The scores by class name, and a sentence on how they compare with the run's."""
    validation = data.validation()
    group_of = {Path(sample.file).name: sample.group for sample in data.prepared("validation")}
    names = validation.files

    def images() -> Iterator[tuple[io.BytesIO, Sample]]:
        for index in tqdm(indices, "Re-checking", unit="image", disable=None):
            content, target = validation.read(index)
            name = Path(names[index]).name if names else ""
            if 0 <= target < model.num_classes:  # a data set marks a hidden label as -1
                yield io.BytesIO(content), Sample(name, str(target), group_of.get(name))

    named = _outputs_by_name(model.pretrained_cfg["label_names"], data)
    results = list(readable(run_on_files(model, images(), eval_transform(model))))
    if not results:
        raise ValueError("None of the run's validation images can be scored. Pass --no-check to export anyway.")
    targets = range(model.num_classes)
    scores = score(results, {str(target): named.get(target, target) for target in targets})
    as_numbered = score(results, {str(target): target for target in targets})
    by_name, by_number = (list(map(_PER_IMAGE[metric], own.answers)) for own in (scores, as_numbered))

    measured, total = statistics.fmean(by_name), len(validation.dataset)
    images_checked = f"{len(by_name):,} of the {total:,}" if len(by_name) < total else f"all {total:,}"
    if _agrees(by_name, claim, total, metric):
        return (
            scores,
            f"The run's {metric} was {claim:.2f}. Re-checked by class name on {images_checked}: {measured:.2f}.",
        )
    is_better = measured < claim if metric == "loss" else measured > claim
    if is_better and _agrees(by_number, claim, total, metric):
        warnings.warn(
            f"The validation folder lacks a class, so train.py numbered it wrongly: its {metric} of {claim:.2f} means "
            "nothing, nor does its choice of the best epoch. `timm-rope-vit prepare` gives both sides every class.",
            stacklevel=2,
        )
        return scores, f"Measured by class name on {images_checked}, which lack a class."
    raise ValueError(
        f"The run's {metric} is {claim:.2f}, but the exported model gets {measured:.2f} on {images_checked} validation "
        f"images, so nothing was written. Likely causes: {_CAUSES}. --no-check exports it anyway, with no score."
    )


def _outputs_by_name(labels: Sequence[str], data: RunData) -> dict[int, int]:
    """A validation image's target -> the output that bears its class's name."""
    trained, validated = data.train().classes, data.validation().classes
    if strangers := [name for name in validated if name not in trained]:
        raise ValueError(
            f"The validation images have a class {strangers[0]!r} that the training images lack, so nothing was "
            "written. Was a folder renamed? If not, train.py's score is wrong: train on the output of "
            "`timm-rope-vit prepare`. --no-check exports it anyway, with no score."
        )
    if not all(isinstance(name, str) for name in trained):  # a class map of numbers
        trained = validated = data.classes()
    found = match_classes(filter(None, trained), labels)
    output_of = {trained[name]: output for name, output in found.items()}
    # Labels may reword the folders' names. Those folders take the remaining outputs in order.
    reworded = sorted({index for name, index in trained.items() if name} - set(output_of))
    taken = set(output_of.values())
    spare = (output for output, label in enumerate(labels) if output not in taken and label != unused_label(output))
    output_of.update(zip(reworded, spare, strict=False))
    return {target: output_of.get(trained[name], trained[name]) for name, target in validated.items()}


def _agrees(values: Sequence[float], claim: float, total: int, metric: str) -> bool:
    """Whether a sample's mean lies within sampling error of the claim about all `total` images."""
    unsampled = (total - len(values)) / max(total - 1, 1)
    sampling_error = statistics.pstdev(values) * math.sqrt(unsampled / len(values))
    # Mixed precision and other hardware tip a few close calls: allow a point, or one image of a small set.
    rounding = 0.02 + 0.02 * claim if metric == "loss" else min(max(1.0, 100 / total), 10.0) + 1e-3
    return abs(statistics.fmean(values) - claim) <= _STANDARD_ERRORS * sampling_error + rounding
