"""A folder for each task. Its `task.py` has a `TASK`, and its `card.py`, which needs no extra package, a `card`."""

from importlib import import_module
from typing import TYPE_CHECKING

from ..hub.outputs import task_of
from ..hub.usage import TaskCard
from ..models.timm_api import TimmModel

if TYPE_CHECKING:
    from .interface import Task

_FOLDERS = {
    **dict.fromkeys(("classification", "multilabel", "regression"), "classification"),
    "segmentation": "segmentation",
}


def task_named(name: str) -> "Task":
    return import_module(f".{_FOLDERS[name]}.task", __name__).TASK


def card_of(model: TimmModel) -> TaskCard:
    return import_module(f".{_FOLDERS[task_of(model)]}.card", __name__).card(model) if model.num_classes else TaskCard()
