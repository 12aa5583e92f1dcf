"""What a model's config says of its input. With a `max_seq_len`, an image keeps its shape, as in timm's NaFlex."""

import math
from collections.abc import Sequence
from typing import Any

from timm.data import resolve_input_data_config

from ..data.levels import Levels
from ..formats.notes import read_note, write_note
from ..layers.coordinates import CoordinateEncoding
from ..models.features import backbone_of
from ..models.timm_api import TimmModel
from ..models.vit import VisionTransformer
from .outputs import record_task, task_of

# What a model inherits from its entrypoint's or its base's config, but is untrue of the fine-tuned weights.
_STALE = ("tag", "test_input_size", "test_crop_pct", "description")


def input_shape(model: TimmModel) -> tuple[int, ...]:
    """One input at the trained size. timm's config has no room for a third axis, so that comes from the model."""
    channels, height, width = model.pretrained_cfg["input_size"]
    return channels, *backbone_of(model).patch_embed.img_size[:-2], height, width


def levels_of(model: TimmModel) -> Levels | None:
    """The scale on which its images of more than 8 bits are read, if it records one."""
    black, white = (read_note(model.pretrained_cfg, name) for name in ("black_level", "white_level"))
    return None if white is None else Levels(float(black or 0), float(white))


def max_seq_len_of(model: TimmModel) -> int | None:
    """The recorded number of patches. None if the model crops its images, or was given another input size since."""
    recorded = read_note(model.pretrained_cfg, "max_seq_len") if takes_naflex(model) else None
    if recorded is None or tuple(model.pretrained_cfg["input_size"][1:]) != _square_input(model, int(recorded))[1:]:
        return None
    return int(recorded)


def takes_naflex(model: TimmModel) -> bool:
    return isinstance(model, VisionTransformer) and model.patch_embed.num_axes == 2


def record_training(model: TimmModel, task: str, data_config: dict[str, Any]) -> None:
    """Make the config and the training grid describe this training, not the weights that it began from."""
    cfg = model.pretrained_cfg
    for key in _STALE:
        cfg.pop(key, None)
    cfg.update(resolve_input_data_config(model, data_config), num_classes=model.num_classes)
    if not task == task_of(model) == "segmentation":  # that task shows in the model itself
        record_task(cfg, task)
    if "white_level" in data_config:
        write_note(cfg, "white_level", data_config["white_level"])
        write_note(cfg, "black_level", data_config.get("black_level") or None)
    write_note(cfg, "novelty", None)
    write_note(cfg, "max_seq_len", None)
    if (max_seq_len := data_config.get("max_seq_len")) is not None:
        _record_max_seq_len(model, max_seq_len)
    # Index coordinates ignore the grid, so it still is the base's. It matters once someone asks for rescaled ones.
    for name, encoding in backbone_of(model).named_modules():
        if isinstance(encoding, CoordinateEncoding) and encoding.coords == "index" and encoding.train_grid is not None:
            encoding.train_grid = encoding.train_grid.new_tensor(trained_grid(model, name))


def trained_grid(model: TimmModel, name: str) -> Sequence[int]:
    """The grid that the encoding of this name covers: its window if it counts from one, or else the input's patches."""
    blocks = backbone_of(model).describe_blocks(input_shape(model)[1:])
    return next(info.encoding_grid for info in blocks if name.startswith(f"{info.name}."))


def _record_max_seq_len(model: TimmModel, max_seq_len: int) -> None:
    """Tools that know only timm's config squash the whole image into the square that has as many patches."""
    if not takes_naflex(model):
        raise ValueError("max_seq_len is for a ViT on images. Describe this model's input with input_size instead.")
    if type(max_seq_len) is not int or max_seq_len < 1:
        raise ValueError(f"max_seq_len must be a positive whole number of patches, not {max_seq_len!r}.")
    model.pretrained_cfg.update(input_size=_square_input(model, max_seq_len), crop_pct=1.0, crop_mode="squash")
    write_note(model.pretrained_cfg, "max_seq_len", max_seq_len)


def _square_input(model: TimmModel, max_seq_len: int) -> tuple[int, ...]:
    backbone = backbone_of(model)
    return backbone.in_chans, *(math.isqrt(max_seq_len) * side for side in backbone.patch_embed.patch_size)
