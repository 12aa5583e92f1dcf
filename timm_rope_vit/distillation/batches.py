"""Which crops each step shows, at what size, and their pixels on a model's device."""

import itertools
import math
import os
import random
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
from einops import rearrange
from timm.data import resolve_model_data_config
from torch import Tensor

from ..data.crops import Crops
from ..models.backbone import Backbone

_GOLDEN_RATIO = (1 + 5**0.5) / 2  # its multiples cover a range evenly, however few are taken
_MAX_ASPECT = 3.0
_OWN_ASPECT_SHARE = 0.4
_VARIED_STEPS_IN_A_ROW = 3


class Shape(NamedTuple):
    """The height and width at which each model sees the same crop."""

    student: Sequence[int]
    teacher: Sequence[int]
    side_by_side: int = 1  # crops in one image, which teach a patch to ignore what is far from it


class Batch(NamedTuple):
    numbers: range  # of its crops
    shape: Shape


class Views(NamedTuple):
    """A batch's images, normalised, as each model sees them."""

    student: Tensor
    teacher: Tensor


def varied_shapes(size_range: Sequence[int], teacher: Backbone) -> Iterator[Shape]:
    """Shapes with the area of a square whose side is log-uniform in this range. The teacher keeps its own size.

    Now and then the student gets that size too, at which each patch has an exact counterpart.
    """
    (smallest, largest), draw = size_range, random.Random(0)
    for step in itertools.count():
        if step % _VARIED_STEPS_IN_A_ROW == 0:
            yield own_shape(teacher)
        side = smallest * (largest / smallest) ** (step * _GOLDEN_RATIO % 1)
        aspect = 1.0 if draw.random() < _OWN_ASPECT_SHARE else _MAX_ASPECT ** draw.triangular(-1, 1)
        yield scaled_shape(side, teacher, aspect)


def scaled_shape(side: float, teacher: Backbone, aspect: float = 1.0) -> Shape:
    """Whole patches with about the area of this square, and `aspect` times as wide as the teacher's own shape."""
    stem = teacher.patch_embed
    stretch = math.sqrt(aspect * stem.img_size[1] / stem.img_size[0])
    sides = side / stretch, side * stretch
    size = [max(1, round(length / patch)) * patch for length, patch in zip(sides, stem.patch_size, strict=True)]
    return Shape(size, stem.img_size)


def training_batches(shapes: Iterable[Shape], batch_size: int, teacher: Backbone) -> Iterator[Batch]:
    """A larger shape gets fewer images, so that each step has about as many patches."""
    first = 0
    for shape in shapes:
        area = math.prod(shape.student) * shape.side_by_side / math.prod(teacher.patch_embed.img_size)
        images = max(1, round(batch_size / max(area, 1)))  # the teacher's work does not shrink with a small one
        count = images * shape.side_by_side
        yield Batch(range(first, first + count), shape)
        first += count


def plain_batches(count: int, batch_size: int, shape: Shape) -> list[Batch]:
    """The first `count` crops."""
    return [Batch(range(start, min(start + batch_size, count)), shape) for start in range(0, count, batch_size)]


def own_shape(teacher: Backbone) -> Shape:
    return Shape(teacher.patch_embed.img_size, teacher.patch_embed.img_size)


def cut_batches(crops: Crops, batches: Iterable[Batch], teacher: Backbone) -> Iterator[Views]:
    """Threads cut the crops ahead, to keep an accelerator fed. On a CPU, more would only take its cores.

    Pillow lets threads run at once, and they share a decoded scan. Where worker processes are spawned, as on Windows
    and macOS, each would run the caller's script again.
    """
    device, config = next(teacher.parameters()).device, resolve_model_data_config(teacher)
    mean, std = (255 * torch.tensor(config[name], device=device)[:, None, None] for name in ("mean", "std"))

    def cut(numbers: range, shape: Shape) -> list[Tensor]:
        views = zip(*(crops.cut(number, shape.student, shape.teacher) for number in numbers), strict=True)
        side_by_side = "(image crop) c h w -> image c h (crop w)"
        return [rearrange(list(pixels), side_by_side, crop=shape.side_by_side) for pixels in views]

    def normalised(job: Future[list[Tensor]]) -> Views:
        return Views(*((pixels.to(device) - mean) / std for pixels in job.result()))

    workers = 1 if device.type == "cpu" else min(os.cpu_count() or 1, 8)
    pending: deque[Future[list[Tensor]]] = deque()
    with ThreadPoolExecutor(workers) as threads:
        for batch in batches:
            pending.append(threads.submit(cut, *batch))
            if len(pending) > workers:
                yield normalised(pending.popleft())
        yield from map(normalised, pending)
