"""What a classifier said of labelled images, and the figures that follow from that."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import binomtest

from ...data.dataset import Dataset
from ...data.labels import match_classes
from ...data.rows import Row
from ...hub.card import Provenance
from ...hub.outputs import class_names, task_of
from ...inference.running import Runner
from ...inference.transforms import Transform, eval_transform
from ...system.wording import counted, listed
from ..evaluation import Evaluation, NoScoreError, data_uri, unseen_among
from ..intervals import Interval, grouped_interval, wilson_interval
from .answers import Answering, draw_evidence

_SIGNIFICANCE = 0.025  # one side of a 95% interval
_WEAKEST = 5
_PICTURE_SIDE = 200
_PAGE_BYTES, _BYTES_OF_A_NAME = 8_000_000, 300


class Scored(NamedTuple):
    row: Row
    target: int  # the output that bears the row's class
    guess: int
    probability: float  # of the guess
    is_unfamiliar: bool | None = None
    evidence: np.ndarray | None = None  # for a wrong guess


class ClassFigures(NamedTuple):
    output: int
    images: int
    right: int
    guesses: int  # how often the model chose it

    @property
    def recall(self) -> float:
        return 100 * self.right / self.images


@dataclass(frozen=True, kw_only=True)
class ClassifierEvaluation(Evaluation):
    metric, heading, template = "top1", "Top-1", "classification/page.html"

    answers: list[Scored] = field(repr=False)

    @cached_property
    def hits(self) -> np.ndarray:
        return np.array([answer.guess == answer.target for answer in self.answers])

    @property
    def images(self) -> int:
        return len(self.answers)

    @property
    def score(self) -> float:
        return 100 * float(self.hits.mean())

    top1 = score

    @cached_property
    def interval(self) -> Interval | None:
        _, groups, sizes = np.unique([own.row.group for own in self.answers], return_inverse=True, return_counts=True)
        if len(sizes) == self.images:
            return wilson_interval(int(self.hits.sum()), self.images)
        if len(sizes) == 1:
            return None
        without_each = (self.hits.sum() - np.bincount(groups, self.hits)) / (self.images - sizes)
        return grouped_interval(self.score / 100, without_each, sizes, self.images)

    @cached_property
    def classes(self) -> list[ClassFigures]:
        """Those that have images here, the weakest first."""
        targets, guesses = np.array([(answer.target, answer.guess) for answer in self.answers]).T
        counts = [np.bincount(of, minlength=len(self.names)).tolist() for of in (targets, targets[self.hits], guesses)]
        figures = [ClassFigures(output, *own) for output, own in enumerate(zip(*counts, strict=True))]
        return sorted((own for own in figures if own.images), key=lambda own: own.recall)

    @property
    def balanced_accuracy(self) -> float:
        return float(np.mean([own.recall for own in self.classes]))

    @property
    def majority_share(self) -> float:
        """The `top1` of always answering the commonest class."""
        return 100 * max(own.images for own in self.classes) / self.images

    @property
    def unfamiliar(self) -> int | None:
        """How many of these known images the model marks as none of its classes, if it has a threshold."""
        marks = [answer.is_unfamiliar for answer in self.answers]
        return None if None in marks else marks.count(True)

    @cached_property
    def mistakes(self) -> list[Scored]:
        """The most confident first."""
        return sorted((own for own in self.answers if own.guess != own.target), key=lambda own: -own.probability)

    @cached_property
    def confusions(self) -> dict[int, dict[int, list[Scored]]]:
        """The mistakes by class and by guess."""
        confusions: dict[int, dict[int, list[Scored]]] = {own.output: defaultdict(list) for own in self.classes}
        for mistake in self.mistakes:
            confusions[mistake.target][mistake.guess].append(mistake)
        return {output: dict(sorted(own.items(), key=lambda pair: -len(pair[1]))) for output, own in confusions.items()}

    def pairs(self) -> list[list[Scored]]:
        """The mistakes of each class and guess, the commonest first."""
        return sorted((pair for own in self.confusions.values() for pair in own.values()), key=len, reverse=True)

    def pictures(self) -> dict[str, str]:
        """By file, as many mistakes as a page holds. Each class gets one before any gets another."""
        turns, order = Counter[int](), []
        for mistake in self.mistakes:
            turns[mistake.target] += 1
            order.append((turns[mistake.target], mistake))
        pictures, room = {}, _PAGE_BYTES - _BYTES_OF_A_NAME * (len(self.classes) + 2 * len(self.mistakes))
        for _, mistake in sorted(order, key=lambda item: item[0]):
            if room < 0:
                break
            photo = self.photo(mistake.row, _PICTURE_SIDE)
            uri = data_uri(photo if mistake.evidence is None else draw_evidence(photo, mistake.evidence))
            pictures[mistake.row.file], room = uri, room - len(uri)
        return pictures

    def in_words(self) -> str:
        marked = "" if self.unfamiliar is None else f" It marks {self.unfamiliar:,} of the images as unfamiliar."
        return (
            f"{self.interval_in_words()}, and the balanced accuracy is {self.balanced_accuracy:.1f}. "
            f"Always answering the commonest class would score {self.majority_share:.1f}.{marked}"
        )

    def lines_by_class(self) -> list[str]:
        weakest = [own for own in self.classes[:_WEAKEST] if own.right < own.images]
        lines = [f"  {own.recall:5.1f}  {self.names[own.output]} ({own.right:,} of {own.images:,})" for own in weakest]
        return ["The weakest classes:", *lines] if lines else []

    def details(self) -> dict[str, Any]:
        names = self.names
        return {
            "balanced_accuracy": self.balanced_accuracy,
            "majority_share": self.majority_share,
            "unfamiliar": self.unfamiliar,
            "classes": [{"name": names[own.output], **own._asdict(), "recall": own.recall} for own in self.classes],
            "mistakes": [
                {"image": row.name, "label": names[target], "guess": names[guess], "probability": probability}
                for row, target, guess, probability, *_ in self.mistakes
            ],
        }

    def is_clearly_worse_than(self, other: "ClassifierEvaluation") -> bool:
        """McNemar's exact test, for two models' answers to the same images."""
        lost, won = int((other.hits & ~self.hits).sum()), int((self.hits & ~other.hits).sum())
        return lost > won and binomtest(lost, lost + won, alternative="greater").pvalue < _SIGNIFICANCE


def evaluate(
    runner: Runner, dataset: Dataset, provenance: Provenance, transform: Transform | None = None
) -> ClassifierEvaluation:
    model, names = runner.model, class_names(runner.model)
    if (task := task_of(model)) != "classification":
        raise ValueError(f"This scores one class for each image, but the model's task is {task}.")
    if names is None:
        raise ValueError("This model does not name its classes. Give them to `timm_rope_vit.export`, as its labels.")
    if not dataset.rows:
        raise NoScoreError("There are no labelled images to score.")
    labels = sorted({str(row.label) for row in dataset.rows})
    output_of = match_classes(labels, names)
    if not output_of:
        raise ValueError(f"The images' classes ({listed(labels)}) are not the model's ({listed(names)}). Rename them.")
    known = [row for row in dataset.rows if row.label in output_of]
    rows, count_seen, remarks = unseen_among(known, provenance.seen_images)
    if strangers := [label for label in labels if label not in output_of]:
        images = counted(len(dataset.rows) - len(known), "image")
        remarks.append(f"The score leaves out {images} of classes that the model lacks: {listed(strangers)}.")

    answering, answers = Answering(model), []
    for row, outputs in runner.run_rows(rows, transform or eval_transform(model), answering, "Scoring"):
        logits, evidence, is_unfamiliar = answering.read(outputs)
        target, guess = output_of[str(row.label)], int(logits.argmax())
        probability = float(logits.softmax(dim=0)[guess])
        answers.append(Scored(row, target, guess, probability, is_unfamiliar, None if guess == target else evidence))
    if not answers:
        raise NoScoreError("None of the images can be read, so there is no score.")
    if unreadable := len(rows) - len(answers):
        remarks.append(f"The score leaves out {counted(unreadable, 'image')} that cannot be read.")
    if absent := len(names) - len({answer.target for answer in answers}):
        remarks.append(f"There are no images of {absent:,} of the model's {len(names):,} classes.")
    shown = class_names(model, descriptive=True) or names
    return ClassifierEvaluation(
        names=shown, remarks=remarks, seen_images=count_seen, levels=runner.levels, answers=answers
    )
