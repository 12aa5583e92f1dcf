"""What a head's outputs mean: one class of many, independent labels, or values."""

from typing import Any

# Our names, which are train.py's, and transformers' `problem_type` for each.
PROBLEM_TYPES = {
    "classification": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regression": "regression",
}
# timm's config has no field for this and refuses new ones, but it carries `notes` through every save and load.
_NOTE = "task: "


def record_task(cfg: dict[str, Any], task: str) -> None:
    """Write the task into a `pretrained_cfg`, in place of its notes."""
    if task not in PROBLEM_TYPES:
        raise ValueError(f"task must be one of {', '.join(map(repr, PROBLEM_TYPES))}, not {task!r}.")
    cfg["notes"] = (_NOTE + task,)


def task_of(model: Any) -> str:
    """The recorded task. Without one, a single output is a value, since its softmax would always be 1."""
    notes = model.pretrained_cfg.get("notes") or ()
    unrecorded = "regression" if model.num_classes == 1 else "classification"
    return next((task for task in PROBLEM_TYPES if _NOTE + task in notes), unrecorded)
