"""The one scorer: what a classifier said of labelled images, and the figures that follow from that."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.stats import binomtest, norm
from torch import Tensor

from ..data.labelled import Sample
from ..hub.card import Score

_Z = norm.ppf(0.975)
_SIGNIFICANCE = 0.025  # one side of a 95% interval


class Answer(NamedTuple):
    sample: Sample
    target: int  # the output that bears the sample's class
    guess: int
    confidence: float  # the probability of the guess
    rank: int  # of the target, from 0
    loss: float


class ClassFigures(NamedTuple):
    output: int
    images: int
    right: int
    guesses: int  # how often the model chose it

    @property
    def recall(self) -> float:
        return 100 * self.right / self.images


@dataclass(frozen=True)
class Scores:
    """Figures in percent. It holds a few numbers for each image, and no logits."""

    answers: list[Answer]

    @property
    def hits(self) -> np.ndarray:
        return np.array([answer.guess == answer.target for answer in self.answers])

    @property
    def top1(self) -> float:
        return 100 * float(self.hits.mean())

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval of `top1`."""
        share, count = self.top1 / 100, self._effective_count()
        centre = share + _Z**2 / (2 * count)
        radius = _Z * np.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2))
        low, high = np.clip(np.array([centre - radius, centre + radius]) / (1 + _Z**2 / count), 0, 1)
        return 100 * float(low), 100 * float(high)

    @property
    def classes(self) -> list[ClassFigures]:
        """Those that have images here, the weakest first."""
        targets, guesses = np.array([(answer.target, answer.guess) for answer in self.answers]).T
        outputs = max(targets.max(), guesses.max()) + 1
        counts = [np.bincount(of, minlength=outputs).tolist() for of in (targets, targets[self.hits], guesses)]
        figures = [ClassFigures(*row) for row in zip(range(outputs), *counts, strict=True)]
        return sorted((own for own in figures if own.images), key=lambda own: own.recall)

    @property
    def balanced_accuracy(self) -> float:
        return float(np.mean([own.recall for own in self.classes]))

    @property
    def majority_share(self) -> float:
        """The `top1` of always answering the commonest class."""
        return 100 * max(own.images for own in self.classes) / len(self.answers)

    @property
    def mistakes(self) -> list[Answer]:
        """The most confident first."""
        wrong = (answer for answer in self.answers if answer.guess != answer.target)
        return sorted(wrong, key=lambda answer: -answer.confidence)

    def in_words(self) -> str:
        low, high = self.interval
        return (
            f"The 95% interval is {low:.1f} to {high:.1f}, and the balanced accuracy is {self.balanced_accuracy:.1f}. "
            f"Always answering the commonest class would score {self.majority_share:.1f}."
        )

    def for_card(self, dataset: str, split: str, chose: str = "nothing", remarks: Iterable[str] = ()) -> Score:
        images = f"{len(self.answers):,} {split} images of {dataset}, which chose {chose}"
        return Score("top1", self.top1, dataset, " ".join([f"on {images}.", self.in_words(), *remarks]))

    def is_clearly_worse_than(self, other: "Scores") -> bool:
        """McNemar's exact test, for two models' answers to the same images."""
        lost, won = int((other.hits & ~self.hits).sum()), int((self.hits & ~other.hits).sum())
        return lost > won and binomtest(lost, lost + won, alternative="greater").pvalue < _SIGNIFICANCE

    def _effective_count(self) -> float:
        """The images of one patient or scene are often right or wrong together, and then count for fewer."""
        numbers: dict[Hashable, int] = {}
        keys = (answer.sample.group or index for index, answer in enumerate(self.answers))
        groups, hits = [numbers.setdefault(key, len(numbers)) for key in keys], self.hits
        if hits.var() == 0 or len(numbers) == 1:
            return len(numbers)
        squares_by_group = np.square(np.bincount(groups, hits - hits.mean())).sum()
        design_effect = squares_by_group / (len(hits) * hits.var())
        return len(hits) / max(float(design_effect), 1.0)


def score(results: Iterable[tuple[Tensor, Sample]], output_of: dict[str, int]) -> Scores:
    """Score each sample's logits against the output that bears its label."""
    answers = []
    for logits, sample in results:
        target, guess, log_probabilities = output_of[sample.label], int(logits.argmax()), logits.log_softmax(dim=0)
        confidence, loss = log_probabilities[guess].exp().item(), -log_probabilities[target].item()
        answers.append(Answer(sample, target, guess, confidence, int((logits > logits[target]).sum()), loss))
    if not answers:
        raise ValueError("None of the images can be read, so there is no score.")
    return Scores(answers)
