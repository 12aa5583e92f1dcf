"""What a prepared folder's held-out images say of a fine-tuned model, beyond its run's own score."""

import dataclasses
import random
import warnings

from ..evaluation.evaluate import evaluate
from ..hub.card import Provenance
from ..hub.tasks import task_of
from ..inference.running import open_model
from ..models.timm_api import TimmModel
from .checkpoints import Checkpoint
from .recheck import SAMPLE_SIZE
from .run_data import RunData

_ENOUGH_TO_COMPARE = 100  # images; the test split makes up for a smaller validation split


def with_test_score(model: TimmModel, data: RunData, provenance: Provenance) -> Provenance:
    """Where the card may state a score, one from the test split takes the place of that from validation."""
    names, samples = model.pretrained_cfg["label_names"], data.prepared("test")
    is_comparable = task_of(model) == "classification" and all(sample.label in names for sample in samples)
    if provenance.score is None or not samples or not is_comparable:
        return provenance
    stated = evaluate(model, samples, provenance.seen_images).for_card(data.name, "test")
    return dataclasses.replace(provenance, score=stated or provenance.score)


def compare_with_start(model: TimmModel, checkpoint: Checkpoint, data: RunData) -> None:
    """Warn if the run began from a classifier of the same classes, and made it clearly worse."""
    draw, folder = random.Random(0), checkpoint.base_folder
    validation, test = (data.prepared(split) for split in ("validation", "test"))
    samples = draw.sample(validation, min(len(validation), SAMPLE_SIZE))
    samples += draw.sample(test, min(len(test), max(_ENOUGH_TO_COMPARE - len(samples), 0)))
    if folder is None or not samples or not (folder / "model.safetensors").is_file():
        return
    names = model.pretrained_cfg["label_names"]
    start = open_model(str(folder)).to(next(model.parameters()).device)
    are_classifiers = task_of(start) == task_of(model) == "classification"
    if not are_classifiers or start.pretrained_cfg.get("label_names") != names or samples[0].label not in names:
        return
    before, after = (evaluate(own, samples, seen=()).scores for own in (start, model))
    if after.is_clearly_worse_than(before):
        warnings.warn(
            f"Fine-tuning made the model clearly worse: on {len(after.answers):,} held-out images, its top-1 fell from "
            f"{before.top1:.1f} to {after.top1:.1f}. Use {folder}, which is better, or train again with a lower --lr.",
            stacklevel=2,
        )
