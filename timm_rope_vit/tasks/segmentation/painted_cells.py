"""Painted images as one table of cells, from which a batch of crops is a single gather."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from tqdm import tqdm

from ...data.masks.values import UNPAINTED
from ...data.rows import Row
from ...inference.running import Runner
from ...models.segmenter import Segmenter
from .segment import features_of, read_photo

_AS_CELLS = "... (row h) (column w) -> (row column) ... h w"
_AS_CROPS = "crop row column ... h w -> crop ... (row h) (column w)"


class Crops(NamedTuple):
    maps: list[Tensor]  # (crops, channels, rows, columns), the backbone's features at each scale
    pixels: Tensor  # (crops, in_chans, height, width), normalised
    classes: Tensor  # (crops, height, width)


class PaintedCells:
    """The frozen backbone sees each image once, and whole. Features and pixels are kept in 16 bits, on its device."""

    @torch.no_grad()
    def __init__(self, runner: Runner, rows: Sequence[Row], masks: Sequence[np.ndarray]) -> None:
        model, device = cast(Segmenter, runner.model), runner.hardware.device
        (tall, wide), zoom = model.cell(), round(1 / model.pixel_scale)
        images, grids = [], []
        for row, mask in zip(tqdm(rows, "Embedding", unit="image", disable=None), masks, strict=True):
            height, width = mask.shape
            maps, pixels = features_of(runner, read_photo(runner, row.file).image, (0, 0, width, height))
            padded = F.pad(torch.from_numpy(mask), (0, -width % wide, 0, -height % tall), value=UNPAINTED)
            classes = padded[zoom // 2 :: zoom, zoom // 2 :: zoom].to(device)
            grids.append(grid := (math.ceil(height / tall), math.ceil(width / wide)))
            parts = (*(x[0].half() for x in (*maps, pixels)), classes)
            images.append([rearrange(part, _AS_CELLS, row=grid[0], column=grid[1]) for part in parts])
        *self.maps, self.pixels, self.classes = map(torch.cat, zip(*images, strict=True))
        self.grids = torch.tensor(grids, device=device)  # (images, 2)
        self.sizes = self.grids.prod(dim=1)
        self.starts = self.sizes.cumsum(dim=0) - self.sizes  # each image's first cell
        # Rare classes are drawn more often. A weight in the loss would help them too, but would swell their areas.
        rarity = self.classes.flatten().bincount(minlength=UNPAINTED + 1).clamp(min=1).rsqrt()
        rarity[UNPAINTED] = 0
        self.weights = torch.cat([rarity[own.flatten(1).int()].sum(dim=1) for own in self.classes.split(4096)])

    def statistics(self, scale: int) -> tuple[Tensor, Tensor]:
        """The standard deviation and the mean of each feature."""
        cells = self.maps[scale]
        return torch.std_mean(cells[:: len(cells) // 4096 + 1].float(), dim=(0, 2, 3), correction=0)

    def anchors(self, images: Sequence[int], count: int) -> Tensor:
        """Painted cells of these images, drawn at random."""
        is_used = torch.zeros_like(self.sizes).index_fill(0, self.sizes.new_tensor(images), 1)
        return torch.multinomial(self.weights * is_used.repeat_interleave(self.sizes), count, replacement=True)

    def around(self, anchors: Tensor, side: int) -> Crops:
        """Crops of `side` cells, each with its anchor somewhere in it."""
        images = torch.searchsorted(self.starts, anchors, right=True) - 1
        starts, grids = self.starts[images], self.grids[images]
        places = torch.stack(((anchors - starts) // grids[:, 1], (anchors - starts) % grids[:, 1]), dim=1)
        corners = (places - torch.randint_like(places, side)).minimum(grids - side).clamp(min=0)
        spans = corners[:, :, None] + torch.arange(side, device=anchors.device)  # (crops, 2, side)
        rows, columns = spans.minimum(grids[:, :, None] - 1).unbind(dim=1)
        crops = self._gather((starts[:, None] + rows * grids[:, 1:])[:, :, None] + columns[:, None])
        # An image that is smaller than a crop repeats its last cells, unpainted.
        is_outside = (spans >= grids[:, :, None]).unbind(dim=1)
        tall, wide = (
            own.repeat_interleave(n, dim=1) for own, n in zip(is_outside, self.classes.shape[1:], strict=True)
        )
        return crops._replace(classes=crops.classes.masked_fill(tall[:, :, None] | wide[:, None], UNPAINTED).long())

    def whole(self, image: int) -> Crops:
        rows, columns = self.grids[image].tolist()
        return self._gather(self.starts[image] + torch.arange(rows * columns).view(1, rows, columns).to(self.starts))

    def _gather(self, index: Tensor) -> Crops:
        *maps, pixels = (rearrange(part[index], _AS_CROPS).float() for part in (*self.maps, self.pixels))
        return Crops(maps, pixels, rearrange(self.classes[index], _AS_CROPS))
