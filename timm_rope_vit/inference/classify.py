"""Name a classifier's outputs."""

from typing import Any

import torch
from timm.data import ImageNetInfo, infer_imagenet_subset
from torch import Tensor, nn

from ..hub.tasks import task_of


def class_names(model: Any, descriptive: bool = False) -> list[str] | None:
    """One name per output: the saved ones, or ImageNet's if the count is theirs, as timm assumes."""
    if not model.num_classes:
        raise ValueError("This model has no classifier. Fine-tune it, or get its vectors with `timm-rope-vit embed`.")
    cfg = model.pretrained_cfg
    names, descriptions = cfg.get("label_names"), cfg.get("label_descriptions") or {}
    if isinstance(names, dict):  # JSON keys are strings
        names = [names.get(str(index), str(index)) for index in range(model.num_classes)]
    if not names and (subset := infer_imagenet_subset(model)):
        info = ImageNetInfo(subset)
        names, descriptions = info.label_names(), info.label_descriptions(as_dict=True)
    if not names:
        return None
    return [descriptions.get(name, name) for name in names] if descriptive else list(names)


def interpret(model: nn.Module, outputs: Tensor, names: list[str] | None, top: int) -> list[dict[str, Any]]:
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
