"""Save a model that someone trained as a Hub folder, with what its users need to know."""

import copy
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, cast

from torch import nn

from ..data.finding import Images
from ..data.labels import names_in_order
from ..formats.notes import without_head
from ..hub.card import Provenance
from ..hub.folder import ModelFolder, Save, save_own
from ..hub.inputs import max_seq_len_of, record_training
from ..hub.outputs import task_of
from ..importing.from_trainer import bare_model
from ..layers.checks import check_choice
from ..models.backbone import Backbone
from ..models.features import backbone_of
from ..system.extras import explained_imports
from ..tasks import card_of
from .to_timm import save_for_timm

_CROP_KEYS = ("input_size", "crop_pct", "crop_mode")
_DATA_KEYS = (*_CROP_KEYS, "mean", "std", "interpolation", "max_seq_len", "white_level", "black_level")
_DATA_CHOICES = {
    "crop_mode": ("center", "squash", "border"),
    "interpolation": ("bicubic", "bilinear", "nearest", "box", "hamming", "lanczos"),
}


def export(
    model: nn.Module,
    folder: str | PathLike[str],
    *,
    labels: Sequence[str] | Mapping[str, int] | None = None,
    task: str | None = None,
    data_config: Mapping[str, Any] | None = None,
    license: str | None = None,
    overwrite: bool = False,
    format: str = "timm-rope-vit",
    images: Images | None = None,
) -> None:
    """Write the weights, config and card that `timm.create_model("local-dir:FOLDER")` and the commands take.

    The folder is loaded again and compared with the model before it appears. The model is left as it was.
    In distributed training, call this on one process.

    Args:
        model: One of our models, on any device. It may be a `features_only` model, be compiled whole or by block,
            or be wrapped by DDP, an EMA or transformers.
        folder: A new or empty folder.
        labels: One name per output, or a data set's `class_to_idx`. None keeps the model's, if its head is unchanged.
        task: `"classification"`, `"multilabel"` or `"regression"`. None keeps the model's, likewise.
        data_config: How validation images were prepared, where that differs from the model's config: any of
            timm's `input_size` (channels, height, width), `mean`, `std`, `interpolation`, `crop_pct` and `crop_mode`.
            For NaFlex, `max_seq_len` replaces the size and the crop. For a three-axis model `input_size` is that
            of one frame, and the depth is that of its `img_size`. The two levels are those of `read_image`.
        license: The licence to declare. None keeps the one in the model's config.
        overwrite: Replace an earlier export.
        format: `"timm"` loads in stock timm and transformers, and `"onnx"` in onnxruntime, without this package.
            `"onnx-int8"` is smaller and faster, and needs `images`.
        images: Some like those that the model will see, on which an int8 copy must agree with it.
    """
    save, place = saver(format, images), ModelFolder(folder, overwrite)
    model = bare_model(model)
    if not isinstance(backbone_of(model), Backbone):
        raise ValueError(f"export takes a timm_rope_vit model; convert this {type(model).__name__} first.")
    trained = copy.deepcopy(cast(Backbone, model)).cpu().float().eval()
    data_config = _complete_data_config(data_config or {}, trained)
    if trained.num_classes != trained.pretrained_cfg.get("num_classes"):
        trained.pretrained_cfg = without_head(trained.pretrained_cfg)
    cfg = trained.pretrained_cfg
    if labels is not None:
        cfg.update(label_names=_as_names(labels, trained.num_classes), label_descriptions=None)
    cfg["license"] = license or cfg.get("license")
    record_training(trained, task or task_of(trained), data_config)
    place.write(trained, card_of(trained), Provenance("Saved with `timm_rope_vit.export`."), save)


def saver(format: str, images: Images | None = None) -> Save:
    check_choice("format", format, ("timm-rope-vit", "timm", "onnx", "onnx-int8"))
    if (format == "onnx-int8") != (images is not None):
        raise ValueError("format='onnx-int8' is compared with the model on `images`, which no other format takes.")
    if not format.startswith("onnx"):
        return save_for_timm if format == "timm" else save_own
    with explained_imports():
        from .to_onnx import onnx_saver
    return onnx_saver(images)


def _complete_data_config(data_config: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """Check `data_config`, and return it with the model's NaFlex length unless it describes a crop."""
    if unknown := [key for key in data_config if key not in _DATA_KEYS]:
        raise ValueError(f"data_config takes {', '.join(_DATA_KEYS)}, not {', '.join(unknown)}.")
    for key, choices in _DATA_CHOICES.items():  # timm would accept others, until someone predicts
        check_choice(key, data_config.get(key, choices[0]), choices)
    black, white = data_config.get("black_level") or 0, data_config.get("white_level")
    if white is not None and not (type(white) in (int, float) and type(black) in (int, float) and black < white):
        raise ValueError(f"white_level must be a number above black_level, such as 4095, not {white!r}.")
    crop_keys = [key for key in _CROP_KEYS if key in data_config]
    if crop_keys and data_config.get("max_seq_len") is not None:
        raise ValueError(f"With max_seq_len an image keeps its shape and is not cropped. Leave out {crop_keys[0]}.")
    if backbone_of(model).patch_embed.num_axes == 3 and len(data_config.get("input_size", ())) == 4:
        raise ValueError(
            "timm's input_size is (channels, height, width), so leave out the depth. To record another depth, first "
            "call model.set_input_size(img_size=(depth, height, width))."
        )
    return {"max_seq_len": None if crop_keys else max_seq_len_of(model), **data_config}


def _as_names(labels: Any, outputs: int) -> list[str]:
    if isinstance(labels, Mapping) and all(isinstance(index, int) for index in labels.values()):
        labels = names_in_order(labels)
    if isinstance(labels, str | set | frozenset | Mapping | PathLike):
        raise ValueError("labels must be a list of names in output order, or a dict from name to output.")
    if len(labels) != outputs:
        raise ValueError(f"There are {len(labels)} labels for a model with {outputs} outputs; give one per output.")
    return [str(label) for label in labels]
