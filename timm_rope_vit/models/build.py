"""Build a backbone through timm, with its weights and, if asked, as a feature extractor."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import timm
import torch
from timm.models import PretrainedCfg, build_model_with_cfg, resolve_pretrained_cfg
from torch import nn

from ..formats.changed_encodings import SLOTS
from ..formats.conventions import Request
from ..formats.format import State
from ..formats.loading import filter_checkpoint, filter_features
from ..formats.notes import record_base_model
from ..formats.older_files import TEXT_IS_READ
from ..layers.checks import as_size, axes_of, check_choice
from ..layers.coordinates import CoordinateEncoding
from ..system.downloads import explained_downloads
from ..system.timm_private import update_model_args
from .backbone import Backbone, adopt_input_size
from .features import STRIDES, Features, Pyramid
from .limits import check_ranges
from .own_weights import update_file
from .published import tag_arguments
from .segmenter import Segmenter
from .swin import SwinTransformer
from .text_values import read_text_values

# Swin's trainer pickles its settings beside the weights. Read as a plain mapping, they run none of yacs's code.
_SETTINGS_AS_MAPPING = (OrderedDict, "yacs.config.CfgNode")


def build(
    backbone: type[Backbone], name: str, defaults: dict[str, Any], pretrained: bool, kwargs: dict[str, Any]
) -> nn.Module:
    """Create the entrypoint `name`, with the caller's `kwargs` over its `defaults`."""
    reference_grid = kwargs.get("ref_feat_shape")
    kwargs = read_text_values(backbone, kwargs, kwargs.get("pretrained_model_args", {}))
    has_text = kwargs.pop(TEXT_IS_READ, False)
    cfg = resolve_pretrained_cfg(name, kwargs.get("pretrained_cfg"), kwargs.get("pretrained_cfg_overlay"))
    check_ranges({"input_size": cfg.input_size})
    if pretrained:
        _check_has_weights(name, cfg)
    of_the_tag = tag_arguments(name, cfg.tag)
    defaults = defaults | of_the_tag
    # Libraries pass this to any timm ViT that must take other sizes.
    if not kwargs.pop("dynamic_img_size", True):
        raise ValueError("These models take any image size; leave dynamic_img_size out.")

    feature_cfg = _take_feature_cfg(backbone, defaults, kwargs)
    signature = {key: parameter.default for key, parameter in inspect.signature(backbone).parameters.items()}
    named = {key: of_the_tag[key] for key in SLOTS if key in of_the_tag} | kwargs
    request = Request(name, signature | defaults, named, update_file(f"{name}.{cfg.tag}"))
    checkpoint_filter: Callable[..., Any] = partial(filter_checkpoint, request=request)
    of_the_wrapper: State = {}
    if kwargs.get("pretrained_model_args", {}).get("features_only"):
        checkpoint_filter = partial(filter_features, request=request, keep=of_the_wrapper)
    arguments = defaults | kwargs
    axes = 3 if axes_of(arguments.get("patch_size")) == 3 else 2
    # timm reads an img_size as two sides, so one of three goes around it.
    unseen = {"img_size": arguments.pop("img_size")} if axes == 3 and "img_size" in arguments else {}
    constructor: Any = partial(Segmenter if arguments.get("pixel_head_chans") else backbone, **unseen)
    with torch.serialization.safe_globals([_SETTINGS_AS_MAPPING]), explained_downloads(cfg.hf_hub_id):
        model: Any = build_model_with_cfg(
            constructor,
            name,
            pretrained,
            pretrained_filter_fn=checkpoint_filter,
            feature_cfg=feature_cfg,
            **arguments,
        )
    if of_the_wrapper:
        if not isinstance(model, Features) or model.state_dict().keys() != of_the_wrapper.keys():
            raise ValueError("These weights are a features_only model's. Load them with its own out_indices.")
        model.load_state_dict(of_the_wrapper | {f"model.{key}": t for key, t in model.model.state_dict().items()})
    if reference_grid is not None:
        _set_train_grid(model, as_size("ref_feat_shape", reference_grid, axes))
    if pretrained:
        record_base_model(model.pretrained_cfg)
    update_model_args(model, **unseen)
    update_model_args(model, **{key: value for key, value in of_the_tag.items() if key not in kwargs})
    if has_text:
        update_model_args(model, **{TEXT_IS_READ: True})
    # A saved model keeps the preprocessing that it was saved with, unless the caller resizes it.
    saved_img_size = kwargs.get("pretrained_model_args", {}).get("img_size")
    overlay = kwargs.get("pretrained_cfg_overlay") or {}
    if kwargs.get("img_size", saved_img_size) != saved_img_size and "input_size" not in overlay:
        adopt_input_size(model, as_size("img_size", kwargs["img_size"], axes))
    return model


def _set_train_grid(model: nn.Module, grid: tuple[int, ...]) -> None:
    for module in model.modules():
        if isinstance(module, CoordinateEncoding):
            module.set_train_grid(grid)


def _take_feature_cfg(backbone: type[Backbone], defaults: dict[str, Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """How timm is to wrap the model if `features_only` is set. The arguments that say so leave `kwargs`."""
    arguments, wrapper = defaults | kwargs, kwargs.pop("feature_cls", None)
    cfg: dict[str, Any] = {"feature_cls": Features if wrapper in (None, "getter") else wrapper}
    is_pyramid, is_swin = bool(arguments.get("pyramid")), backbone is SwinTransformer
    if is_pyramid and cfg["feature_cls"] is not Features:
        raise ValueError(f"feature_cls={wrapper!r} cannot make a pyramid. Leave it out, or pass pyramid=False.")
    output_stride = _checked_output_stride(kwargs.pop("output_stride", STRIDES[-1]), is_pyramid, is_swin)
    if is_swin:
        cfg["out_indices"] = len(arguments["depths"])
        cfg |= {} if wrapper or is_pyramid else {"output_fmt": "NHWC"}  # as timm's
    elif is_pyramid:
        cfg |= {"feature_cls": Pyramid, "out_indices": len(STRIDES), "output_stride": output_stride}
    else:
        cfg["out_indices"] = min(3, arguments["depth"])
    if (chosen := kwargs.pop("out_indices", None)) is not None:
        cfg["out_indices"] = chosen
    cfg |= kwargs.pop("feature_cfg", None) or {}
    if kwargs.get("features_only"):
        _check_out_indices(cfg["out_indices"], arguments, is_swin)
    return cfg


def _check_out_indices(chosen: int | Sequence[int], arguments: dict[str, Any], is_swin: bool) -> None:
    remedy = "Choose among those."
    if is_swin:
        count, maps = len(arguments["depths"]), "stages"
    elif arguments.get("pyramid"):
        count, maps = len(STRIDES), "levels of its pyramid"
        remedy = "If yours are the numbers of blocks, pass pyramid=False, which gives those blocks' maps."
    else:
        count, maps = arguments["depth"], "blocks"
    indices = [-chosen] if isinstance(chosen, int) else chosen  # a number means that many of the last
    if not all(-count <= index < count for index in indices):
        raise ValueError(f"out_indices={chosen} must lie among this model's {count} {maps}, 0 to {count - 1}. {remedy}")


def _checked_output_stride(stride: int, is_pyramid: bool, is_swin: bool) -> int:
    check_choice("output_stride", stride, STRIDES[1:])
    if stride != STRIDES[-1] and is_swin:
        raise ValueError(
            f"A Swin cannot serve output_stride={stride}: its stages widen by merging 2 x 2 tokens, which has no "
            "dilated form. Use a decoder that takes a stride of 32, or a ViT with pyramid=True."
        )
    if stride != STRIDES[-1] and not is_pyramid:
        raise ValueError(
            f"A ViT's maps all have the stride of its patches. For output_stride={stride}, pass pyramid=True."
        )
    return stride


def _check_has_weights(name: str, cfg: PretrainedCfg) -> None:
    if not (cfg.has_weights or cfg.state_dict):
        family = name.rsplit("_", 1)[0]
        names = timm.list_pretrained(name) or sorted({own.split(".")[0] for own in timm.list_pretrained(f"{family}_*")})
        raise RuntimeError(
            f"No pretrained weights exist for {name}. These have some: {', '.join(names)}. "
            "Or pass pretrained=False, or bring another model over with timm_rope_vit.convert."
        )
