"""Save a model that someone trained as a Hub folder, with what its users need to know."""

import copy
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from timm.data import resolve_input_data_config
from torch import nn

from ..data.labels import names_in_order
from ..layers.checks import check_choice
from ..layers.coordinates import CoordinateEncoding
from ..models.backbone import Backbone
from .card import Provenance, input_shape
from .folder import check_destination, write_folder
from .naflex import max_seq_len_of, record_max_seq_len
from .tasks import record_task, task_of

_CROP_KEYS = ("input_size", "crop_pct", "crop_mode")
_DATA_KEYS = (*_CROP_KEYS, "mean", "std", "interpolation", "max_seq_len")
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
            For NaFlex, `max_seq_len` replaces the size and the crop. For a three-axis model `input_size` is that
            of one frame, and the depth is that of its `img_size`.
        license: The licence to declare. None keeps the one in the model's config.
        overwrite: Replace an earlier export.
    """
    check_destination(Path(folder), overwrite)
    trained: Any = copy.deepcopy(_unwrap(model)).cpu().float().eval()
    data_config = _checked(data_config or {}, trained)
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
    if (max_seq_len := data_config.get("max_seq_len")) is not None:
        record_max_seq_len(model, max_seq_len)
    # Index coordinates ignore the grid, so it still is the base's. It matters once someone asks for rescaled ones.
    for name, encoding in model.named_modules():
        if isinstance(encoding, CoordinateEncoding) and encoding.coords == "index" and encoding.train_grid is not None:
            encoding.train_grid = encoding.train_grid.new_tensor(_trained_grid(model, name))


def _checked(data_config: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """`data_config`, with the model's NaFlex length unless it describes a crop."""
    if unknown := [key for key in data_config if key not in _DATA_KEYS]:
        raise ValueError(f"data_config takes {', '.join(_DATA_KEYS)}, not {', '.join(unknown)}.")
    for key, choices in _DATA_CHOICES.items():  # timm would accept others, until someone predicts
        check_choice(key, data_config.get(key, choices[0]), choices)
    crop_keys = [key for key in _CROP_KEYS if key in data_config]
    if crop_keys and data_config.get("max_seq_len") is not None:
        raise ValueError(f"With max_seq_len an image keeps its shape and is not cropped. Leave out {crop_keys[0]}.")
    if model.patch_embed.num_axes == 3 and len(data_config.get("input_size", ())) == 4:
        raise ValueError(
            "timm's input_size is (channels, height, width), so leave out the depth. To record another depth, first "
            "call model.set_input_size(img_size=(depth, height, width))."
        )
    return {"max_seq_len": None if crop_keys else max_seq_len_of(model), **data_config}


def _trained_grid(model: Any, name: str) -> Sequence[int]:
    """The grid that the encoding of this name covers: its window if it counts from one, or else the input's patches."""
    index = int(name.split(".")[1])  # of the stage in a Swin, and of the block in a ViT
    if name.startswith("layers."):
        return model.window_sizes[index]
    if model.pads_windows and model.is_windowed[index]:
        return model.window_size
    return model.patch_embed.dynamic_feat_size(input_shape(model)[1:])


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
