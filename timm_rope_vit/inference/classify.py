"""A model's own preprocessing and class names, and its top classes for an image."""

from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from timm.data import ImageNetInfo, create_transform, infer_imagenet_subset, resolve_input_data_config
from torch import Tensor, nn

MAX_NATIVE_PIXELS = 2048 * 2048  # a ViT's time grows with the square of this


def input_size(model: nn.Module) -> tuple[int, int, int]:
    """(channels, height, width) that the model was trained at."""
    channels, height, width = resolve_input_data_config(model)["input_size"]
    return channels, height, width


def eval_transform(
    model: nn.Module, size: tuple[int, int] | None = None, **overrides: Any
) -> Callable[[Image.Image], Tensor]:
    """The model's validation preprocessing, at its trained size unless `size` is given."""
    config = resolve_input_data_config(model) | overrides
    if size is not None:
        config["input_size"] = (config["input_size"][0], *size)
    transform: Callable[[Image.Image], Tensor] = create_transform(**config)
    return transform


def prepare(model: nn.Module, image: Image.Image, native: bool) -> Tensor:
    """A batch of one image: resized and cropped as in training, or with `native` only normalised."""
    if not native:
        return eval_transform(model)(image)[None]
    if image.width * image.height > MAX_NATIVE_PIXELS:
        raise ValueError(f"--native takes at most {MAX_NATIVE_PIXELS:,} pixels. Scale the image down, or leave it out.")
    return eval_transform(model, (image.height, image.width), crop_pct=1.0, crop_mode="squash")(image)[None]


def class_names(model: Any, descriptive: bool = False) -> list[str] | None:
    """One name per output: the saved ones, or ImageNet's if the count is theirs, as timm assumes."""
    if not model.num_classes:
        raise ValueError("This model has no classifier; fine-tune it first.")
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


@torch.inference_mode()
def top_classes(model: nn.Module, batch: Tensor, count: int) -> list[tuple[int, float]]:
    """(class index, probability) for a batch of one image, most likely first."""
    probabilities = model(batch)[0].float().softmax(dim=0)
    top = probabilities.topk(min(count, len(probabilities)))
    return list(zip(top.indices.tolist(), top.values.tolist(), strict=True))
