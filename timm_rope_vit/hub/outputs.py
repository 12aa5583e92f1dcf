"""What a head's outputs mean: one class of many, independent labels, values, or a class for each pixel."""

from typing import Any

from timm.data import ImageNetInfo, infer_imagenet_subset
from torch import nn

from ..formats.notes import read_note, write_note
from ..models.segmenter import Segmenter
from ..models.timm_api import TimmModel

# Our names, which are train.py's, and transformers' `problem_type` for each.
PROBLEM_TYPES = {
    "classification": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regression": "regression",
}


def record_task(cfg: dict[str, Any], task: str) -> None:
    """Write the task into a `pretrained_cfg`."""
    if task not in PROBLEM_TYPES:
        raise ValueError(f"task must be one of {', '.join(map(repr, PROBLEM_TYPES))}, not {task!r}.")
    write_note(cfg, "task", task)


def task_of(model: TimmModel) -> str:
    """The recorded task. Without one, a single output is a value, since its softmax would always be 1."""
    if isinstance(model, Segmenter):
        return "segmentation"
    recorded = read_note(model.pretrained_cfg, "task")
    if recorded in PROBLEM_TYPES:
        return recorded
    return "regression" if model.num_classes == 1 else "classification"


def class_names(model: TimmModel, descriptive: bool = False) -> list[str] | None:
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


def has_projection(model: TimmModel) -> bool:
    """timm stores CLIP's projection as a head with a bias of zero, which no trained classifier has."""
    is_clip = not isinstance(getattr(model, "norm_pre", nn.Identity()), nn.Identity)
    head = model.get_classifier()
    return is_clip and isinstance(head, nn.Linear) and (head.bias is None or not head.bias.any())


def record_problem_type(cfg: dict[str, Any], problem_type: str | None) -> None:
    """Record the task that a config of transformers states, if it does."""
    for task, name in PROBLEM_TYPES.items():
        if name == problem_type:
            record_task(cfg, task)
