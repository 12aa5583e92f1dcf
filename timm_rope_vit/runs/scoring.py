"""The score that the card of a fine-tuned model may state, and the model's threshold for unfamiliar photos."""

import random
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from ..data.dataset import Dataset
from ..data.labels import match_classes
from ..data.rows import Row
from ..hub.card import Provenance, Score
from ..hub.outputs import task_of
from ..inference.running import Runner, open_model
from ..inference.transforms import eval_transform
from ..system.wording import listed
from ..tasks.classification.novelty import centres_of, familiarity, record_novelty, summaries_of
from ..tasks.classification.scoring import ClassifierEvaluation, evaluate
from ..tasks.evaluation import NoScoreError
from .checkpoints import Checkpoint
from .run_data import MissingDataError, RunData

SAMPLE_SIZE = 1000  # of the training and of the validation images


def review(runner: Runner, checkpoint: Checkpoint, data: RunData, provenance: Provenance) -> Score:
    """A classifier of a prepared folder is scored again. Of any other run, the card quotes the score as unchecked."""
    model, chose = runner.model, "the epoch" if checkpoint.was_chosen_by_score else "nothing"
    if data.prepared is None or task_of(model) != "classification":
        return _quoted(checkpoint, data, provenance, chose)
    prepared = _under_the_models_names(data.prepared, model.pretrained_cfg["label_names"], data)
    train, validation = (_sample(prepared.only(split)) for split in ("train", "validation"))
    _record_novelty(runner, train.rows, validation.rows)
    of_test = of_validation = None
    with suppress(NoScoreError):
        of_test = replace(evaluate(runner, prepared.only("test"), provenance), split="test")
    with suppress(NoScoreError):
        of_validation = replace(evaluate(runner, validation, provenance), split="validation")
    if of_validation and of_validation.images == len(prepared.only("validation").rows):
        _check_claim(of_validation, checkpoint)
    if not (stated := of_test or of_validation):
        raise NoScoreError("The model, or the one that the run began from, has seen all of the held-out images.")
    _compare_with_start(runner, checkpoint, stated)
    return stated.for_card("nothing" if of_test else chose)


def _quoted(checkpoint: Checkpoint, data: RunData, provenance: Provenance, chose: str) -> Score:
    if checkpoint.score is None or not checkpoint.args.val_split:
        raise NoScoreError("The checkpoint has none from validation images.")
    if not data.has_separate_splits():
        raise NoScoreError("Nothing shows that the run's validation images lay apart from its training images.")
    seen = provenance.seen_images
    if seen & data.ids_ever_in("validation") if data.prepared else seen:
        raise NoScoreError("The model that the run began from may have seen its validation images.")
    images = f"on the run's validation images, which chose {chose}."
    return Score(checkpoint.metric, checkpoint.score, f"{images} It is train.py's own figure, and is unchecked.")


def _under_the_models_names(prepared: Dataset, names: list[str], data: RunData) -> Dataset:
    """`labels` may reword the folders' names. Those folders keep the outputs that they were trained on."""
    try:
        output_of = data.classes() | match_classes(prepared.classes, names)
    except MissingDataError:
        output_of = match_classes(prepared.classes, names)
    if strangers := sorted({str(row.label) for row in prepared.only("train").rows} - output_of.keys()):
        raise ValueError(
            f"The run's class map lacks {listed(strangers)}, so train.py passed over those images, and nothing was "
            "written. Train again with the classes.txt that `prepare` wrote, or pass no_check=True to state no score."
        )
    rows = [row._replace(label=names[output_of[row.label]]) for row in prepared.rows if row.label in output_of]
    return replace(prepared, rows=rows)


def _sample(dataset: Dataset) -> Dataset:
    return replace(dataset, rows=random.Random(0).sample(dataset.rows, min(len(dataset.rows), SAMPLE_SIZE)))


def _record_novelty(runner: Runner, train: Sequence[Row], validation: Sequence[Row]) -> None:
    """Fine-tuning has drawn the training images towards their centres, so only others can set the threshold."""
    model, labels = runner.model, sorted({str(row.label) for row in train})

    def head(features: Tensor, size: Sequence[int]) -> list[Tensor]:
        return [summaries_of(model, features, size)]

    known, new = (dict(runner.run_rows(rows, eval_transform(model), head, "Embedding")) for rows in (train, validation))
    if known and new:
        targets = torch.tensor([labels.index(str(row.label)) for row in known])
        centres = centres_of(torch.stack([own for (own,) in known.values()]), targets)
        record_novelty(model, centres, familiarity(torch.stack([own for (own,) in new.values()]), centres))


def _check_claim(measured: ClassifierEvaluation, checkpoint: Checkpoint) -> None:
    """Mixed precision and other hardware tip a few close calls, so a point or one image may differ."""
    if checkpoint.metric != "top1" or checkpoint.score is None or checkpoint.saw_whole_images:
        return
    if checkpoint.score - measured.score > max(1.0, 100 / measured.images) + 1e-3:
        raise ValueError(
            f"The run's top1 is {checkpoint.score:.2f}, but the exported model gets {measured.score:.2f} on its "
            "validation images, so nothing was written. Has the data set changed, or is `labels` in another order? "
            "Pass no_check=True to export it anyway, with no score."
        )


def _compare_with_start(runner: Runner, checkpoint: Checkpoint, after: ClassifierEvaluation) -> None:
    """Warn if the run began from a classifier of the same classes, and made it clearly worse."""
    folder, names = checkpoint.base_folder, runner.model.pretrained_cfg["label_names"]
    if folder is None or not (folder / "model.safetensors").is_file():
        return
    start = open_model(folder)
    if task_of(start) != "classification" or start.pretrained_cfg.get("label_names") != names:
        return
    same_images = Dataset([answer.row for answer in after.answers], names)
    before = evaluate(Runner(start, runner.hardware), same_images, Provenance(""))
    if after.is_clearly_worse_than(before):
        warnings.warn(
            f"Fine-tuning made the model clearly worse: on {after.images_in_words()}, its top-1 fell from "
            f"{before.top1:.1f} to {after.top1:.1f}. Use {folder}, which is better, or train again with a lower --lr.",
            stacklevel=2,
        )
