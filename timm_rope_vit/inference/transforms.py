"""From an image to a model's input."""

import math
import warnings
from collections.abc import Callable
from typing import Any

from PIL import Image
from timm.data import create_transform, resolve_input_data_config
from torch import Tensor

from ..data.images import MAX_PIXELS
from ..hub.inputs import max_seq_len_of, takes_naflex
from ..models.features import backbone_of
from ..models.timm_api import TimmModel

MAX_NATIVE_PIXELS = 2048 * 2048  # a ViT's time grows with the square of this
MAX_GLOBAL_PIXELS = 4096 * 4096  # half an hour for a ViT-S on two cores, and four times that at twice the pixels
_NEAR = (2 / 3, 2)  # within these multiples of the trained side, real classifiers keep most of their accuracy

Transform = Callable[[Image.Image], Tensor]


def input_size(model: TimmModel) -> tuple[int, int, int]:
    """(channels, height, width) that the model was trained at."""
    channels, height, width = resolve_input_data_config(model)["input_size"]
    return channels, height, width


def eval_transform(model: TimmModel, size: tuple[int, int] | None = None, **overrides: Any) -> Transform:
    """The model's validation preprocessing, at its trained size unless `size` is given.

    Under NaFlex an image keeps its shape, and gets at most as many patches as `size` has. A `crop_mode` ends that.
    """
    config = resolve_input_data_config(model) | overrides
    if (max_seq_len := max_seq_len_of(model)) and "crop_mode" not in overrides:
        stem = backbone_of(model).patch_embed
        return whole_transform(model, math.prod(stem.dynamic_feat_size(size)) if size else max_seq_len)
    if size is not None:
        config["input_size"] = (config["input_size"][0], *size)
    transform: Transform = create_transform(**config)
    _, height, width = config["input_size"]

    def bounded(image: Image.Image) -> Tensor:
        # A centre crop first enlarges the whole image until it covers the size.
        zoom = max(height / image.height, width / image.width) / config["crop_pct"]
        if config["crop_mode"] == "center" and zoom**2 * image.height * image.width > MAX_PIXELS:
            raise ValueError(f"too long and thin to enlarge to {height} x {width}. Crop it first.")
        return transform(image)

    return bounded


def whole_transform(model: TimmModel, patches: int | None = None) -> Transform:
    """Crop nothing. For a ViT of ours an image keeps its shape, in as many patches as its input size has by default."""
    if not takes_naflex(model):
        return eval_transform(model, crop_pct=1.0, crop_mode="squash")
    stem = backbone_of(model).patch_embed
    patches = math.prod(stem.dynamic_feat_size(input_size(model)[1:])) if patches is None else patches
    options: dict[str, Any] = {"naflex": True, "patch_size": stem.patch_size, "max_seq_len": max(patches, 1)}
    return create_transform(**resolve_input_data_config(model) | options)


def sees_whole_image(model: TimmModel) -> bool:
    config = resolve_input_data_config(model)
    return bool(max_seq_len_of(model)) or (config["crop_mode"], config["crop_pct"]) == ("squash", 1)


def native_transform(model: TimmModel) -> Transform:
    """Only normalise an image. It warns of the first that is far from the trained size."""
    _, height, width = input_size(model)
    has_warned = False

    def transform(image: Image.Image) -> Tensor:
        nonlocal has_warned
        pixels = image.width * image.height
        if pixels > MAX_NATIVE_PIXELS:
            raise ValueError(f"`native` takes at most {MAX_NATIVE_PIXELS:,} pixels. Scale it down, or leave that out.")
        if not has_warned and not _NEAR[0] <= math.sqrt(pixels / (height * width)) <= _NEAR[1]:
            has_warned = True
            warnings.warn(
                f"An image is {image.height} x {image.width}, but the model was trained at {height} x {width}, and "
                "may do much worse that far from it. Leave out `native`, or measure the loss with `sweep`.",
                stacklevel=2,
            )
        return normalising(model, image)

    return transform


def normalising(model: TimmModel, image: Image.Image) -> Tensor:
    return eval_transform(model, (image.height, image.width), crop_pct=1.0, crop_mode="squash")(image)


def check_time_is_bearable(model: TimmModel, pixels: float) -> None:
    if pixels > MAX_GLOBAL_PIXELS and any(info.window is None for info in backbone_of(model).describe_blocks()):
        raise ValueError(
            f"above {MAX_GLOBAL_PIXELS:,} pixels, this model's global attention would take hours. "
            "Scale the image down, or make the model's time linear with `timm-rope-vit distil`."
        )
