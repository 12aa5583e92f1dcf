"""What every task's score shares: the images that may be scored, its words, and its page."""

import base64
import io
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import jinja2
from PIL import Image

from ..data.images import as_shown, opened
from ..data.levels import Levels
from ..data.prepared import image_id
from ..data.rows import Row
from ..hub.card import Score
from ..hub.folder import CHOSE_EPOCH, SEEN_OTHERS
from ..system.threads import in_threads
from ..system.wording import counted
from .intervals import Interval

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
)
_TEMPLATES.globals["counted"] = counted
_UNRECORDED = "The model does not record all of its training images. The score holds only if these are not among them."


class NoScoreError(ValueError):
    """These images can give no score that would hold on new ones."""


@dataclass(frozen=True, kw_only=True)
class Evaluation(ABC):
    """A model's figures, in percent. Print it for a summary; a notebook shows its page."""

    metric: ClassVar[str]  # as a card and the JSON name it
    heading: ClassVar[str]  # as a sentence begins with it
    template: ClassVar[str]

    names: list[str] = field(repr=False)  # of the model's outputs
    remarks: list[str]  # sentences on what the score leaves out, or cannot vouch for
    seen_images: int | None  # among those given; None if the model does not record its own
    split: str | None = None
    title: str = "Evaluation"
    levels: Levels | None = field(repr=False)

    @property
    @abstractmethod
    def score(self) -> float: ...

    @property
    @abstractmethod
    def interval(self) -> Interval | None:
        """The score's 95% interval. One group of images gives none."""

    @property
    @abstractmethod
    def images(self) -> int: ...

    @abstractmethod
    def in_words(self) -> str:
        """The sentences that go with the score wherever it is stated."""

    @abstractmethod
    def lines_by_class(self) -> list[str]: ...

    @abstractmethod
    def details(self) -> dict[str, Any]:
        """The task's part of the JSON."""

    def __str__(self) -> str:
        headline = f"{self.heading} is {self.score:.1f} on {self.images_in_words()}."
        return "\n".join([headline, self.in_words(), *self.lines_by_class(), *self.remarks])

    def images_in_words(self) -> str:
        return counted(self.images, f"{self.split} image" if self.split else "image")

    def interval_in_words(self) -> str:
        if self.interval is None:
            return "One scene or group gives no interval, since it cannot show how others differ"
        return f"The 95% interval is {self.interval[0]:.1f} to {self.interval[1]:.1f}"

    def for_card(self, chose: str = "nothing") -> Score:
        images = f"on {self.images_in_words()}, which chose {chose}."
        return Score(self.metric, self.score, " ".join([images, self.in_words(), *self.remarks]))

    def as_json(self) -> dict[str, Any]:
        shared = {name: getattr(self, name) for name in ("split", "images", "interval", "seen_images", "remarks")}
        return {self.metric.lower(): self.score} | shared | self.details()

    def as_html(self) -> str:
        """One page, which needs no other file."""
        return _TEMPLATES.get_template(self.template).render(result=self)

    def _repr_html_(self) -> str:
        return _TEMPLATES.get_template("notebook.html").render(page=self.as_html())

    def photo(self, row: Row, side: int) -> Image.Image:
        with opened(row.file) as stored:
            image = as_shown(stored, 3, self.levels)
        image.thumbnail((side, side))
        return image


class Unseen(NamedTuple):
    rows: Sequence[Row]
    count_seen: int | None
    remarks: list[str]


def unseen_among(rows: Sequence[Row], seen: Collection[str]) -> Unseen:
    """`seen` holds the ids of the images that the model was trained or tuned on, if they are known."""
    if not seen:
        return Unseen(rows, None, [_UNRECORDED])
    ids = {row: job.result() for row, job in in_threads(lambda row: image_id(row.file), rows, "Comparing")}
    untrained = [row for row in rows if ids[row] not in seen]
    untouched = [row for row in untrained if CHOSE_EPOCH + ids[row] not in seen]
    unseen = untouched or untrained
    if not unseen:
        raise NoScoreError("The model was trained on all of these images, so they give no score. Label some new ones.")
    count = len(rows) - len(unseen)
    remarks = [f"The model was trained on {count:,} of the images, which the score leaves out."] if count else []
    remarks += [] if untouched else ["These images chose the model's epoch, so new ones may score a little lower."]
    remarks += [_UNRECORDED] if SEEN_OTHERS in seen else []
    return Unseen(unseen, count, remarks)


def data_uri(image: Image.Image, format: str = "jpeg") -> str:
    encoded = io.BytesIO()
    image.save(encoded, format)
    return f"data:image/{format};base64,{base64.b64encode(encoded.getvalue()).decode()}"
