"""Make a model's config describe the training that it has had."""

from collections.abc import Sequence
from typing import Any

from timm.data import resolve_input_data_config

from ..formats.notes import write_note
from ..layers.coordinates import CoordinateEncoding
from ..models.features import backbone_of
from ..models.timm_api import TimmModel
from .naflex import record_max_seq_len
from .tasks import is_segmenter, record_task
from .usage import input_shape

# What a model inherits from its entrypoint's or its base's config, but is untrue of the fine-tuned weights.
_STALE = ("tag", "test_input_size", "test_crop_pct", "description")


def record_training(model: TimmModel, task: str, data_config: dict[str, Any]) -> None:
    """Make the config and the training grid describe this training, not the weights that it began from."""
    cfg = model.pretrained_cfg
    for key in _STALE:
        cfg.pop(key, None)
    cfg.update(resolve_input_data_config(model, data_config), num_classes=model.num_classes)
    if task != "segmentation" or not is_segmenter(model):  # that task shows in the model itself
        record_task(cfg, task)
    if "white_level" in data_config:
        write_note(cfg, "white_level", data_config["white_level"])
    write_note(cfg, "max_seq_len", None)
    if (max_seq_len := data_config.get("max_seq_len")) is not None:
        record_max_seq_len(model, max_seq_len)
    # Index coordinates ignore the grid, so it still is the base's. It matters once someone asks for rescaled ones.
    for name, encoding in backbone_of(model).named_modules():
        if isinstance(encoding, CoordinateEncoding) and encoding.coords == "index" and encoding.train_grid is not None:
            encoding.train_grid = encoding.train_grid.new_tensor(trained_grid(model, name))


def trained_grid(model: TimmModel, name: str) -> Sequence[int]:
    """The grid that the encoding of this name covers: its window if it counts from one, or else the input's patches."""
    blocks = backbone_of(model).describe_blocks(input_shape(model)[1:])
    return next(info.encoding_grid for info in blocks if name.startswith(f"{info.name}."))
