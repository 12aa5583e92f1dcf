"""What fitting a head gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..data.labelled import Sample
from ..hub.card import Provenance
from ..models.backbone import Backbone


class Suspect(NamedTuple):
    """A training image that a head fitted on the others takes for another class."""

    sample: Sample
    probability: float  # of its own label
    guess: str


@dataclass(frozen=True)
class Fitted:
    model: Backbone
    provenance: Provenance
    suspects: Sequence[Suspect] = ()  # the least likely label first
