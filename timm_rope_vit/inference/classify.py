"""From an image file to named outputs, with a model's own preprocessing. Every command that scores takes this path."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, TypeVar

import torch
from PIL import Image
from timm.data import ImageNetInfo, create_transform, infer_imagenet_subset, resolve_input_data_config
from torch import Tensor, nn

from ..conversion.sources import load_model
from ..data.images import MAX_PIXELS, UnreadableImageError, read_image
from ..hub.naflex import max_seq_len_of
from ..hub.tasks import task_of
from ..models.backbone import Backbone
from ..staging import recover

MAX_NATIVE_PIXELS = 2048 * 2048  # a ViT's time grows with the square of this
MAX_BATCH_PIXELS = 4096 * 4096

Target = TypeVar("Target")
ImageFile = str | Path | IO[bytes]


def open_model(source: str, **model_args: Any) -> nn.Module:
    """A model that takes images, after restoring its folder if a command was killed while replacing it."""
    if not Path(source).exists():
        recover(Path(source))
    model = load_model(source, **model_args)
    if isinstance(model, Backbone) and model.patch_embed.num_axes == 3:
        raise ValueError(
            f"{source} takes clips or volumes, but this command reads images. Load it with timm.create_model, "
            "and call it on a tensor of (batch, channels, depth, height, width)."
        )
    return model


def usable_device(name: str) -> torch.device:
    try:
        return torch.zeros((), device=name).device
    except (AssertionError, ImportError, RuntimeError) as error:  # which one depends on the device
        reason = str(error).partition("\n")[0].rstrip(".")
        raise ValueError(f"--device {name} cannot be used here ({reason}). Try --device cpu.") from error


def input_size(model: nn.Module) -> tuple[int, int, int]:
    """(channels, height, width) that the model was trained at."""
    channels, height, width = resolve_input_data_config(model)["input_size"]
    return channels, height, width


def eval_transform(
    model: Any, size: tuple[int, int] | None = None, **overrides: Any
) -> Callable[[Image.Image], Tensor]:
    """The model's validation preprocessing, at its trained size unless `size` is given.

    Under NaFlex an image keeps its shape, and gets at most as many patches as `size` has. A `crop_mode` ends that.
    """
    config = resolve_input_data_config(model) | overrides
    if (max_seq_len := max_seq_len_of(model)) and "crop_mode" not in overrides:
        patches = max_seq_len if size is None else max(1, math.prod(model.patch_embed.dynamic_feat_size(size)))
        return create_transform(**config, naflex=True, patch_size=model.patch_embed.patch_size, max_seq_len=patches)
    if size is not None:
        config["input_size"] = (config["input_size"][0], *size)
    transform: Callable[[Image.Image], Tensor] = create_transform(**config)
    _, height, width = config["input_size"]

    def bounded(image: Image.Image) -> Tensor:
        # A centre crop first enlarges the whole image until it covers the size.
        zoom = max(height / image.height, width / image.width) / config["crop_pct"]
        if config["crop_mode"] == "center" and zoom**2 * image.height * image.width > MAX_PIXELS:
            raise ValueError(f"too long and thin to enlarge to {height} x {width}. Crop it first.")
        return transform(image)

    return bounded


def preprocess(model: nn.Module, file: ImageFile, transform: Callable[[Image.Image], Tensor] | None) -> Tensor:
    """An image as the model takes it. With no `transform` it keeps its shape, and is only normalised."""
    image = read_image(file, input_size(model)[0])
    if transform is None:
        if image.width * image.height > MAX_NATIVE_PIXELS:
            reason = f"--native takes at most {MAX_NATIVE_PIXELS:,} pixels. Scale the image down, or leave it out."
            raise UnreadableImageError(file, reason)
        transform = eval_transform(model, (image.height, image.width), crop_pct=1.0, crop_mode="squash")
    try:
        return transform(image)
    except ValueError as error:
        raise UnreadableImageError(file, str(error)) from error


@torch.inference_mode()
def run_model(model: nn.Module, images: list[Tensor]) -> Tensor:
    """(images, outputs), in float32 on the CPU. Images of one shape run together, so none needs padding."""
    outputs: dict[int, Tensor] = {}
    for shape in dict.fromkeys(image.shape for image in images):
        alike = {index: image for index, image in enumerate(images) if image.shape == shape}
        batch = torch.stack(list(alike.values())).to(next(model.parameters()).device)
        try:
            outputs.update(zip(alike, model(batch).float().cpu(), strict=True))
        except AssertionError as error:  # how timm's own ViTs and Swins refuse a size
            raise ValueError(
                f"This model cannot run at {shape[1]} x {shape[2]} ({str(error).rstrip('.')}). "
                "`timm-rope-vit convert` makes a copy that takes any size."
            ) from error
    return torch.stack([outputs[index] for index in range(len(images))])


def run_on_files(
    model: nn.Module,
    samples: Iterable[tuple[ImageFile, Target]],
    transform: Callable[[Image.Image], Tensor],
    batch_size: int = 32,
) -> Iterator[tuple[Tensor, Target]]:
    """The outputs for each image that can be read, with its target. One warning counts the others."""
    images, targets, failures = [], [], []
    for file, target in samples:
        try:
            images.append(preprocess(model, file, transform))
        except UnreadableImageError as error:
            failures.append(str(error) if isinstance(file, str | Path) else error.reason)
            continue
        targets.append(target)
        if len(images) == batch_size or (len(images) + 1) * images[0][0].numel() > MAX_BATCH_PIXELS:
            yield from zip(run_model(model, images), targets, strict=True)
            images, targets = [], []
    if images:
        yield from zip(run_model(model, images), targets, strict=True)
    if failures:
        warnings.warn(f"The score leaves out {len(failures)} of the images. The first: {failures[0]}", stacklevel=2)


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


def interpret(model: nn.Module, outputs: Tensor, names: list[str] | None, top: int) -> list[dict[str, Any]]:
    """One image's `top` labels with their probabilities, most likely first; or all of a regressor's values."""
    task = task_of(model)
    if task == "regression":
        key, numbers, indices = "value", outputs, torch.arange(len(outputs))
    else:
        probabilities = outputs.sigmoid() if task == "multilabel" else outputs.softmax(dim=0)
        key, (numbers, indices) = "probability", probabilities.topk(min(top, len(outputs)))
    return [
        {"label": names[index] if names else str(index), "index": index, key: number}
        for index, number in zip(indices.tolist(), numbers.tolist(), strict=True)
    ]
