"""What a student is to give: its teacher's outputs in sliding tiles, less the teacher's map of position."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange, reduce
from torch import Tensor

from ..models.backbone import Backbone
from .outputs import Outputs, outputs_of


@dataclass(frozen=True)
class Targets:
    teacher: Backbone
    position_map: Tensor | None = None  # (width, rows, columns), taken from the patches of each tile

    @torch.no_grad()
    def __call__(self, images: Tensor, with_branches: bool = False) -> Outputs:
        """Images larger than the teacher's own size are cut into tiles of that size, which overlap by half."""
        stem = self.teacher.patch_embed
        if images.shape[2:] == stem.img_size:
            return self._of_tiles(images, with_branches)
        (height, width), grid = stem.img_size, stem.dynamic_feat_size(images.shape[2:])
        down, across = tile_step(self.teacher)
        tiles = images.unfold(2, height, down).unfold(3, width, across)
        outputs = self._of_tiles(rearrange(tiles, "image c y x h w -> (image y x) c h w"), False)
        pooled, logits = (
            reduce(vectors, "(image tile) c -> image c", "mean", image=len(images))
            for vectors in (outputs.pooled, outputs.logits)
        )
        return Outputs(_mean_of_maps(outputs.patches, len(images), grid), pooled, logits)

    def _of_tiles(self, tiles: Tensor, with_branches: bool) -> Outputs:
        outputs = outputs_of(self.teacher, tiles, with_branches)
        return outputs if self.position_map is None else outputs._replace(patches=outputs.patches - self.position_map)


def tile_step(teacher: Backbone) -> tuple[int, int]:
    """The pixels from one tile to the next, down and across."""
    (rows, columns), (height, width) = teacher.patch_embed.grid_size, teacher.patch_embed.patch_size
    return rows // 2 * height, columns // 2 * width


@torch.no_grad()
def position_map(teacher: Backbone, batches: Iterable[Tensor]) -> Tensor:
    """What the teacher's patches hold at each place, whatever they show. A student would learn it from the edges.

    Each batch is rolled to a random offset. Otherwise a street's sky, always at the top, would count as position.
    """
    total, count = torch.zeros(()), 0
    for images in batches:
        offsets = [int(torch.randint(side, ())) for side in images.shape[2:]]
        total = total + outputs_of(teacher, images.roll(offsets, dims=(2, 3))).patches.sum(dim=0)
        count += len(images)
    return (total - total.mean(dim=(1, 2), keepdim=True)) / count


def _mean_of_maps(maps: Tensor, images: int, grid: tuple[int, ...]) -> Tensor:
    """(images x tiles, width, rows, columns) -> (images, width, *grid), the mean of the tiles that cover each patch."""
    tile = maps.shape[2:]
    step = tile[0] // 2, tile[1] // 2
    columns = rearrange(maps, "(image tile) c h w -> image (c h w) tile", image=images)
    coverage = F.fold(torch.ones_like(columns[:1, : tile.numel()]), grid, tile, stride=step)
    return F.fold(columns, grid, tile, stride=step) / coverage
