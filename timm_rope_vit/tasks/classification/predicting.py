"""Name a classifier's answers, and write them down."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...data.errors import UnreadableImageError
from ...data.images import ImageSource
from ...hub.outputs import class_names, task_of
from ...inference.running import Runner
from ...inference.transforms import eval_transform, native_transform
from ..destination import Destination
from ..interface import Prediction
from .answers import Answering, draw_evidence

_EVIDENCE_SIDE = 1024


@dataclass(frozen=True, kw_only=True)
class Classified(Prediction):
    classes: list[dict[str, Any]]  # each has a label, an index, and a probability or a regressor's value
    unfamiliar: bool | None  # whether it is unlike every class; None if the model has no threshold for that
    evidence: np.ndarray | None = field(repr=False)  # (rows, columns): each patch's score for the best class

    @property
    def label(self) -> str:
        return self.classes[0]["label"]

    def as_json(self) -> dict[str, Any]:
        mark = {} if self.unfamiliar is None else {"unfamiliar": self.unfamiliar}
        return {"image": self.image, "classes": self.classes} | mark

    def __str__(self) -> str:
        numbers = [f"{own['value']:6.6g}" if "value" in own else f"{own['probability']:6.1%}" for own in self.classes]
        lines = [f"  {number}  {own['label']}" for number, own in zip(numbers, self.classes, strict=True)]
        lines[0] += "  (unfamiliar: probably none of these)" if self.unfamiliar else ""
        return "\n".join([str(self.image), *lines])


def predict(
    runner: Runner, images: Iterable[ImageSource], destination: Destination, top: int, native: bool = False
) -> Iterator[Prediction]:
    model, table = runner.model, list[dict[str, object]]()
    names = class_names(model, descriptive=True) or list(map(str, range(model.num_classes)))
    answering, task = Answering(model, is_whole=native), task_of(model)
    if destination.out and not answering.has_evidence:
        raise ValueError(
            "`out` draws each patch's score, but this model scores no patches of the whole photo. "
            "Leave it out, or `fit` the model again."
        )
    destination.reserve_files(lambda image: ["-evidence.jpg"])
    transform = native_transform(model) if native else eval_transform(model)
    for index, (image, outputs) in enumerate(runner.run(images, transform, answering)):
        name = image if isinstance(image, str) else None
        if isinstance(outputs, UnreadableImageError):
            table.append({"image": name, "error": outputs.reason})
            yield Prediction(name, outputs.reason)
            continue
        logits, evidence, is_unfamiliar = answering.read(outputs)
        result = Classified(name, classes=_named(logits, names, task, top), unfamiliar=is_unfamiliar, evidence=evidence)
        if destination.out and evidence is not None:
            photo = runner.read(image)
            photo.thumbnail((_EVIDENCE_SIDE, _EVIDENCE_SIDE))
            with destination.writing(index) as (file,):
                draw_evidence(photo, evidence, _caption(result)).save(file, quality=90)
        table += [_row(result)] if destination.csv else []
        yield result
    headings = list(dict.fromkeys(key for row in sorted(table, key=len, reverse=True) for key in row))
    destination.write_table(destination.csv, headings, ([row.get(key) for key in headings] for row in table))


def _named(outputs: Tensor, names: list[str], task: str, top: int) -> list[dict[str, Any]]:
    """The `top` labels with their probabilities, most likely first; or all of a regressor's values."""
    if task == "regression":
        key, numbers, indices = "value", outputs, torch.arange(len(outputs))
    else:
        probabilities = outputs.sigmoid() if task == "multilabel" else outputs.softmax(dim=0)
        key, (numbers, indices) = "probability", probabilities.topk(min(top, len(outputs)))
    pairs = zip(indices.tolist(), numbers.tolist(), strict=True)
    return [{"label": names[index], "index": index, key: number} for index, number in pairs]


def _caption(result: Classified) -> str:
    return " ".join(str(result).splitlines()[1].split())


def _row(result: Classified) -> dict[str, object]:
    row: dict[str, object] = {"image": result.image}
    for place, own in enumerate(result.classes, 1):
        ending, key = f"_{place}" if place > 1 else "", "value" if "value" in own else "probability"
        row |= {f"label{ending}": own["label"], f"{key}{ending}": float(f"{own[key]:.6g}")}
        row |= {"unfamiliar": result.unfamiliar} if result.unfamiliar is not None else {}
    return row
