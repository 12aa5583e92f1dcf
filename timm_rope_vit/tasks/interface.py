"""What a task brings, and what it takes and gives."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..data.dataset import Dataset
from ..data.images import ImageSource
from ..data.masks.values import MaskValue
from ..hub.card import Provenance
from ..inference.running import Runner
from ..models.backbone import Backbone
from ..models.timm_api import TimmModel
from .destination import Destination
from .evaluation import Evaluation


class Suspect(NamedTuple):
    """A training image that a head fitted on the others takes for another class."""

    image: str
    probability: float  # of its own label
    guess: str


@dataclass(frozen=True)
class Fitted:
    model: Backbone
    summary: str  # what was fitted, and what was chosen
    evaluation: Evaluation | None = None  # on images that took no part
    suspects: Sequence[Suspect] = ()  # the least likely label first
    local_files: Mapping[str, bytes] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Prediction:
    image: str | None  # its file
    error: str | None = None  # why there is no answer

    def as_json(self) -> dict[str, Any]:
        return {"image": self.image, "error": self.error}

    def __str__(self) -> str:
        return f"{self.image}: {self.error}"


@dataclass(frozen=True, kw_only=True)
class Task:
    """Each function also takes, by name, those of its command's options that only this task has."""

    model: str  # such as "a classifier"
    data: str  # what it is scored on, as a remedy
    fit: Callable[..., Fitted]  # from a `Runner` of the backbone, the training `Dataset` and a seed
    fit_options: tuple[str, ...] = ()
    evaluate: Callable[[Runner, Dataset, Provenance], Evaluation]
    predict: Callable[[Runner, Iterable[ImageSource], Destination, int], Iterator[Prediction]]
    predict_options: tuple[str, ...] = ()
    mask_values: Callable[[TimmModel], Sequence[MaskValue]] = lambda model: ()
    can_fine_tune: bool = False  # with timm's train.py

    def own(self, accepted: tuple[str, ...], **options: Any) -> dict[str, Any]:
        """Those of the options that are set, which must be this task's."""
        given = {name: value for name, value in options.items() if value}
        if others := [name for name in given if name not in accepted]:
            raise ValueError(f"`{others[0]}` does not apply to {self.model}. Leave it out.")
        return given
