"""Batches of crops, on a model's device and normalised for it."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
from einops import rearrange
from timm.data import resolve_model_data_config
from torch import Tensor

from ..data.crops import Crops
from ..models.backbone import Backbone
from .targets import tile_step


class Canvas(NamedTuple):
    """The shape of a batch's images. Each crop is as large as this many of the teacher's half-overlapping tiles."""

    tiles_down: int = 1
    tiles_across: int = 1
    side_by_side: int = 1  # crops in one image, which teach a patch to ignore what is far from it


class Batch(NamedTuple):
    numbers: range  # of its crops
    canvas: Canvas = Canvas()


def plain_batches(count: int, size: int) -> list[Batch]:
    """The first `count` crops, at the teacher's own size."""
    return [Batch(range(start, min(start + size, count))) for start in range(0, count, size)]


def cut_batches(crops: Crops, batches: Iterable[Batch], teacher: Backbone) -> Iterator[Tensor]:
    """Threads cut the crops ahead, to keep an accelerator fed. On a CPU, more would only take its cores.

    Pillow lets threads run at once, and they share a decoded scan. Where worker processes are spawned, as on Windows
    and macOS, each would run the caller's script again.
    """
    device, config = next(teacher.parameters()).device, resolve_model_data_config(teacher)
    mean, std = (255 * torch.tensor(config[name], device=device)[:, None, None] for name in ("mean", "std"))
    (height, width), (down, across) = teacher.patch_embed.img_size, tile_step(teacher)

    def cut(numbers: range, canvas: Canvas) -> Tensor:
        size = height + (canvas.tiles_down - 1) * down, width + (canvas.tiles_across - 1) * across
        pixels = [crops.cut(number, size) for number in numbers]
        return rearrange(pixels, "(image crop) c h w -> image c h (crop w)", crop=canvas.side_by_side)

    workers = 1 if device.type == "cpu" else min(os.cpu_count() or 1, 8)
    pending: deque[Future[Tensor]] = deque()
    with ThreadPoolExecutor(workers) as threads:
        for batch in batches:
            pending.append(threads.submit(cut, *batch))
            if len(pending) > workers:
                yield (pending.popleft().result().to(device) - mean) / std
        for job in pending:
            yield (job.result().to(device) - mean) / std
