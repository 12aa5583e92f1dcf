"""Measure accuracy over image sizes, under each coordinate rule and window rule."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unicodedata import normalize

import torch
from timm.data.readers.reader_image_folder import find_images_and_targets
from torch import nn
from tqdm import tqdm

from ..models.backbone import Backbone
from ..models.swin import SwinTransformer
from ..weights.folder import model_arguments
from ..weights.sources import load_model
from .classify import class_names, eval_transform, input_size
from .images import read_image

Sample = tuple[str, int]  # a file and its class


@dataclass(frozen=True)
class Result:
    model: str
    coords: str  # empty where the rule does not apply
    windows: str
    height: int
    width: int
    images: int
    top1: float


def sweep(
    sources: Sequence[str],
    data: Path,
    sizes: Sequence[tuple[int, int]],
    *,
    coords: Sequence[str] = (),
    windows: Sequence[str] = ("fixed",),
    limit: int | None = None,
    crop_mode: str | None = None,
    batch_size: int = 32,
    device: str = "cpu",
) -> list[Result]:
    """Evaluate every model at every size. No `coords` means each model's own rule."""
    runs = []  # load and match everything first, so that a mistake in the last model costs no waiting
    for source in sources:
        for rule, model in _under_rules(source, coords):
            samples = labelled_files(data, model, limit)
            runs += [(source, rule, window, model, samples) for window in _window_rules(model, windows)]

    results = []
    with tqdm(total=sum(len(run[-1]) for run in runs) * len(sizes), unit="image") as progress:
        for (source, rule, window, model, samples), size in itertools.product(runs, sizes):
            progress.set_description(f"{Path(source).name} {size[0]}x{size[1]}")
            sized = _with_scaled_windows(model, size) if window == "scaled" else model
            top1 = accuracy(sized.to(device), samples, size, batch_size, crop_mode, progress)
            results.append(Result(source, rule, window, *size, len(samples), top1))
    return results


def labelled_files(data: Path, model: Any, limit: int | None) -> list[Sample]:
    """The images under DATA/CLASS/, matched to the model's outputs by name; `limit` takes an even spread."""
    files, index_of = find_images_and_targets(str(data))
    if not files:
        raise ValueError(f"There are no images in {data}. Give a folder with one subfolder per class.")
    if len({Path(file).relative_to(data).parts[0] for file, _ in files} & {"train", "val", "validation", "test"}) > 1:
        raise ValueError(f"{data} holds several splits. Give the one to evaluate on, such as {data / 'validation'}.")
    names = class_names(model)
    if names is None:
        if len(index_of) != model.num_classes:
            raise ValueError(f"{data} has {len(index_of)} classes, but the model has {model.num_classes} unnamed ones.")
        names = list(index_of)  # timm's order, which training used
    outputs = {normalize("NFC", name): output for output, name in enumerate(names)}  # macOS decomposes accents
    if unknown := [name for name in index_of if normalize("NFC", name) not in outputs]:
        raise ValueError(f"The model has no class {unknown[0]!r}. Name the folders like its own, such as {names[0]!r}.")
    output_of = {index: outputs[normalize("NFC", name)] for name, index in index_of.items()}
    count = min(limit or len(files), len(files))
    return [(file, output_of[index]) for file, index in (files[i * len(files) // count] for i in range(count))]


@torch.inference_mode()
def accuracy(
    model: nn.Module,
    samples: Sequence[Sample],
    size: tuple[int, int],
    batch_size: int,
    crop_mode: str | None,
    progress: tqdm,
) -> float:
    """Top-1 accuracy in percent."""
    transform = eval_transform(model, size, **({"crop_mode": crop_mode} if crop_mode else {}))
    channels, device = input_size(model)[0], next(model.parameters()).device
    correct = 0
    for start in range(0, len(samples), batch_size):
        files, targets = zip(*samples[start : start + batch_size], strict=True)
        images = torch.stack([transform(read_image(file, channels)) for file in files])
        correct += int((model(images.to(device)).argmax(dim=1).cpu() == torch.tensor(targets)).sum())
        progress.update(len(files))
    return 100 * correct / len(samples)


def _under_rules(source: str, coords: Sequence[str]) -> Iterator[tuple[str, nn.Module]]:
    model = load_model(source)
    args = model_arguments(model) if isinstance(model, Backbone) else {}
    own = args["rope_coords"] if args.get("rope", "none") != "none" else ""
    for rule in coords if coords and own in ("index", "rescaled") else [own]:
        yield rule, model if rule == own else load_model(source, rope_coords=rule)


def _window_rules(model: nn.Module, windows: Sequence[str]) -> Sequence[str]:
    return windows if isinstance(model, SwinTransformer) else [""]


def _with_scaled_windows(model: Any, size: tuple[int, int]) -> nn.Module:
    """A copy whose windows cover the same share of the image as in training."""
    trained = input_size(model)[1:]
    scaled = copy.deepcopy(model)
    scaled.set_input_size(
        window_size=[
            [max(1, round(side * new / old)) for side, new, old in zip(window, size, trained, strict=True)]
            for window in model.window_sizes
        ]
    )
    return scaled
