"""Save a model that someone trained as a Hub folder, with what its users need to know."""

import copy
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from timm.data import resolve_input_data_config
from torch import nn

from ..layers.checks import check_choice
from ..models.backbone import Backbone
from .card import Provenance
from .folder import check_destination, model_arguments, write_folder
from .labels import names_in_order
from .tasks import record_task, task_of

_DATA_KEYS = ("input_size", "mean", "std", "interpolation", "crop_pct", "crop_mode")
_DATA_CHOICES = {
    "crop_mode": ("center", "squash", "border"),
    "interpolation": ("bicubic", "bilinear", "nearest", "box", "hamming", "lanczos"),
}
# What a model inherits from its entrypoint's or its base's config, but is untrue of the fine-tuned weights.
_STALE = ("tag", "test_input_size", "test_crop_pct", "description")


def export(
    model: nn.Module,
    folder: str | PathLike[str],
    *,
    labels: Sequence[str] | Mapping[str, int] | None = None,
    task: str | None = None,
    data_config: Mapping[str, Any] | None = None,
    license: str | None = None,
    overwrite: bool = False,
) -> None:
    """Write the weights, config and card that `timm.create_model("local-dir:FOLDER")` and the commands take.

    The folder is loaded again and compared with the model before it appears. The model is left as it was.
    In distributed training, call this on one process.

    Args:
        model: One of our models, on any device. It may be compiled, or wrapped by DDP or an EMA.
        folder: A new or empty folder.
        labels: One name per output, or a data set's `class_to_idx`. None keeps the model's, if its head is unchanged.
        task: `"classification"`, `"multilabel"` or `"regression"`. None keeps the model's, likewise.
        data_config: How validation images were prepared, where that differs from the model's config: any of
            timm's `input_size` (channels, height, width), `mean`, `std`, `interpolation`, `crop_pct` and `crop_mode`.
        license: The licence to declare. None keeps the one in the model's config.
        overwrite: Replace an earlier export.
    """
    check_destination(Path(folder), overwrite)
    data_config = dict(data_config or {})
    if unknown := [key for key in data_config if key not in _DATA_KEYS]:
        raise ValueError(f"data_config takes {', '.join(_DATA_KEYS)}, not {', '.join(unknown)}.")
    for key, choices in _DATA_CHOICES.items():  # timm would accept others, until someone predicts
        check_choice(key, data_config.get(key, choices[0]), choices)
    trained: Any = copy.deepcopy(_unwrap(model)).cpu().float().eval()
    cfg = trained.pretrained_cfg
    if trained.num_classes != cfg["num_classes"]:
        for key in ("label_names", "label_descriptions", "notes"):
            cfg.pop(key, None)
    if labels is not None:
        cfg.update(label_names=_as_names(labels, trained.num_classes), label_descriptions=None)
    cfg["license"] = license or cfg.get("license")
    record_training(trained, task or task_of(trained), data_config)
    write_folder(trained, Path(folder), Provenance("Saved with `timm_rope_vit.export`."), overwrite=overwrite)


def record_training(model: Any, task: str, data_config: dict[str, Any]) -> None:
    """Make the config and the training grid describe this training, not the weights that it began from."""
    cfg = model.pretrained_cfg
    for key in _STALE:
        cfg.pop(key, None)
    cfg.update(resolve_input_data_config(model, data_config), num_classes=model.num_classes)
    record_task(cfg, task)
    # Index coordinates ignore the grid, so it still is the base's. It matters once someone asks for rescaled ones.
    if model_arguments(model)["rope_coords"] == "index":
        state = model.state_dict()
        for key in [key for key in state if key.endswith(".rope.train_grid")]:
            state[key] = state[key].new_tensor(_rope_grid(model, key))
        model.load_state_dict(state)


def _rope_grid(model: Any, key: str) -> Sequence[int]:
    """The grid that the RoPE under this key covers: its window if it counts from one, or else the image's patches."""
    index = int(key.split(".")[1])  # of the stage in a Swin, and of the block in a ViT
    if key.startswith("layers."):
        return model.window_sizes[index]
    if model.pads_windows and model.is_windowed[index]:
        return model.window_size
    return model.patch_embed.dynamic_feat_size(tuple(model.pretrained_cfg["input_size"][1:]))


def _unwrap(model: nn.Module) -> Backbone:
    while not isinstance(model, Backbone):
        children = dict(model.named_children())
        inner = children.get("module", children.get("_orig_mod"))
        if inner is None:
            raise ValueError(f"export takes a timm_rope_vit model; convert this {type(model).__name__} first.")
        model = inner
    return model


def _as_names(labels: Any, outputs: int) -> list[str]:
    if isinstance(labels, Mapping) and all(isinstance(index, int) for index in labels.values()):
        labels = names_in_order(labels)
    if isinstance(labels, str | set | frozenset | Mapping | PathLike):
        raise ValueError("labels must be a list of names in output order, or a dict from name to output.")
    if len(labels) != outputs:
        raise ValueError(f"There are {len(labels)} labels for a model with {outputs} outputs; give one per output.")
    return [str(label) for label in labels]
