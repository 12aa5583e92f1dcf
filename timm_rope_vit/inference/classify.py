"""Name a model's outputs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..hub.tasks import task_of
from ..models.timm_api import TimmModel


def interpret(model: TimmModel, outputs: Tensor, names: list[str] | None, top: int) -> list[dict[str, Any]]:
    """One image's `top` labels with their probabilities, most likely first; or all of a regressor's values."""
    task = task_of(model)
    if task == "regression":
        key, numbers, indices = "value", outputs, torch.arange(len(outputs))
    else:
        probabilities = outputs.sigmoid() if task == "multilabel" else outputs.softmax(dim=0)
        key, (numbers, indices) = "probability", probabilities.topk(min(top, len(outputs)))
    return [
        {"label": names[index] if names else str(index), "index": index, key: number}
        for index, number in zip(indices.tolist(), numbers.tolist(), strict=True)
    ]


def areas(classes: np.ndarray, names: list[str]) -> list[dict[str, Any]]:
    """How much of a segmented image each class covers."""
    counts = torch.from_numpy(classes).flatten().bincount(minlength=len(names)).tolist()
    return [
        {"label": name, "index": index, "pixels": count, "share": count / classes.size}
        for index, (name, count) in enumerate(zip(names, counts, strict=True))
    ]
