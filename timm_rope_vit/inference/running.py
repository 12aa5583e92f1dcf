"""From an image file to outputs, with a model's own preprocessing. Every command takes this path."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from PIL import Image
from timm.data import create_transform, resolve_input_data_config
from torch import Tensor
from tqdm import tqdm

from ..data.images import MAX_PIXELS, ImageFile, UnreadableImageError, read_image
from ..data.labelled import Sample
from ..hub.naflex import max_seq_len_of
from ..hub.pixels import recorded_white_level
from ..importing.sources import load_model
from ..models.backbone import Backbone
from ..models.features import Features, backbone_of
from ..models.timm_api import TimmModel
from ..system.staging import recover

MAX_NATIVE_PIXELS = 2048 * 2048  # a ViT's time grows with the square of this
MAX_BATCH_PIXELS = 4096 * 4096
_NEAR = (2 / 3, 2)  # within these multiples of the trained side, real classifiers keep most of their accuracy

Target = TypeVar("Target")
Transform = Callable[[Image.Image], Tensor]


def open_model(source: str, **model_args: Any) -> TimmModel:
    """A model that takes images, after restoring its folder if a command was killed while replacing it."""
    if not Path(source).exists():
        recover(Path(source))
    model = load_model(source, **model_args)
    if isinstance(model, Features):
        raise ValueError(f"{source} gives feature maps for a decoder. Load it with timm.create_model.")
    if isinstance(model, Backbone) and model.patch_embed.num_axes == 3:
        raise ValueError(
            f"{source} takes clips or volumes, but this command reads images. Load it with timm.create_model, "
            "and call it on a tensor of (batch, channels, depth, height, width)."
        )
    return model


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
        patches = max_seq_len if size is None else max(1, math.prod(stem.dynamic_feat_size(size)))
        tall, wide = stem.patch_size
        return create_transform(**config, naflex=True, patch_size=(tall, wide), max_seq_len=patches)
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


def native_transform(model: TimmModel) -> Transform:
    """Only normalise an image. It warns of the first that is far from the trained size."""
    _, height, width = input_size(model)
    has_warned = False

    def transform(image: Image.Image) -> Tensor:
        nonlocal has_warned
        pixels = image.width * image.height
        if pixels > MAX_NATIVE_PIXELS:
            raise ValueError(f"--native takes at most {MAX_NATIVE_PIXELS:,} pixels. Scale it down, or leave that out.")
        if not has_warned and not _NEAR[0] <= math.sqrt(pixels / (height * width)) <= _NEAR[1]:
            has_warned = True
            warnings.warn(
                f"An image is {image.height} x {image.width}, but the model was trained at {height} x {width}, and "
                "may do much worse that far from it. Leave out --native, or measure the loss with `sweep`.",
                stacklevel=2,
            )
        return normalising(model, image)

    return transform


def normalising(model: TimmModel, image: Image.Image) -> Tensor:
    return eval_transform(model, (image.height, image.width), crop_pct=1.0, crop_mode="squash")(image)


def read_for(model: TimmModel, file: ImageFile) -> Image.Image:
    """The image in the model's channels, and on its scale."""
    return read_image(file, input_size(model)[0], recorded_white_level(model.pretrained_cfg))


def preprocess(model: TimmModel, file: ImageFile, transform: Transform) -> Tensor:
    image = read_for(model, file)
    try:
        return transform(image)
    except ValueError as error:
        raise UnreadableImageError(file, str(error)) from error


def run_on_files(
    model: TimmModel,
    samples: Iterable[tuple[ImageFile, Target]],
    transform: Transform,
    batch_size: int = 32,
    forward: Callable[[Tensor], Tensor] | None = None,
) -> Iterator[tuple[Tensor | UnreadableImageError, Target]]:
    """For each sample in order, the outputs in float32 on the CPU or the reason for none, and its target."""
    waiting: list[tuple[Tensor | UnreadableImageError, Target]] = []
    pixels = 0
    for file, target in samples:
        try:
            image = preprocess(model, file, transform)
        except UnreadableImageError as error:
            waiting.append((error, target))
            continue
        waiting.append((image, target))
        pixels += image[0].numel()
        if len(waiting) >= batch_size or pixels + image[0].numel() > MAX_BATCH_PIXELS:
            yield from _run(model, forward or model, waiting)
            waiting, pixels = [], 0
    yield from _run(model, forward or model, waiting)


def readable(results: Iterable[tuple[Tensor | UnreadableImageError, Target]]) -> Iterator[tuple[Tensor, Target]]:
    """The results for the images that could be read. One warning counts the others."""
    failures = []
    for outputs, target in results:
        if isinstance(outputs, Tensor):
            yield outputs, target
        else:
            failures.append(str(outputs) if isinstance(outputs.file, str | Path) else outputs.reason)
    if failures:
        warnings.warn(f"Left out {len(failures)} of the images. The first: {failures[0]}", stacklevel=2)


def outputs_of_samples(
    model: TimmModel,
    samples: Sequence[Sample],
    title: str,
    batch_size: int = 32,
    forward: Callable[[Tensor], Tensor] | None = None,
    transform: Transform | None = None,
) -> Iterator[tuple[Tensor, Sample]]:
    """The outputs for the samples that can be read, as `predict` would give them, under a progress bar."""
    files = ((sample.file, sample) for sample in tqdm(samples, title, unit="image", disable=None))
    return readable(run_on_files(model, files, transform or eval_transform(model), batch_size, forward))


@torch.inference_mode()
def _run(
    model: TimmModel, forward: Callable[[Tensor], Tensor], samples: list[tuple[Tensor | UnreadableImageError, Target]]
) -> list[tuple[Tensor | UnreadableImageError, Target]]:
    """Replace each image by its outputs. Images of one shape run together, so none needs padding."""
    by_shape: defaultdict[torch.Size, dict[int, Tensor]] = defaultdict(dict)
    for index, (image, _) in enumerate(samples):
        if isinstance(image, Tensor):
            by_shape[image.shape][index] = image
    outputs: dict[int, Tensor] = {}
    for shape, images in by_shape.items():
        batch = torch.stack(list(images.values())).to(next(model.parameters()).device)
        try:
            outputs.update(zip(images, forward(batch).float().cpu(), strict=True))
        except AssertionError as error:  # how timm's own ViTs and Swins refuse a size
            raise ValueError(
                f"This model cannot run at {shape[1]} x {shape[2]} ({str(error).rstrip('.')}). "
                "`timm-rope-vit convert` makes a copy that takes any size."
            ) from error
    return [(outputs.get(index, failure), target) for index, (failure, target) in enumerate(samples)]
