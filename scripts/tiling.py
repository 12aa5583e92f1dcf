"""Targets for a crop that is larger than the teacher's own size, from its outputs in sliding tiles."""

import torch
import torch.nn.functional as F
from einops import rearrange, reduce
from torch import Tensor

from timm_rope_vit.distillation.outputs import Outputs
from timm_rope_vit.distillation.targets import Targets


class TiledTargets(Targets):
    def __call__(self, images: Tensor, with_branches: bool = False) -> Outputs:
        """The tiles have the teacher's size, and overlap by half."""
        stem = self.teacher.patch_embed
        if images.shape[2:] == stem.img_size:
            return super().__call__(images, with_branches)
        (height, width), grid = stem.img_size, stem.dynamic_feat_size(images.shape[2:])
        down, across = (count // 2 * side for count, side in zip(stem.grid_size, stem.patch_size, strict=True))
        tiles = images.unfold(2, height, down).unfold(3, width, across)
        outputs = super().__call__(rearrange(tiles, "image c y x h w -> (image y x) c h w"))
        pooled, logits = (
            reduce(vectors, "(image tile) c -> image c", "mean", image=len(images))
            for vectors in (outputs.pooled, outputs.logits)
        )
        return Outputs(_mean_of_maps(outputs.patches, len(images), grid), pooled, logits)


def _mean_of_maps(maps: Tensor, images: int, grid: tuple[int, ...]) -> Tensor:
    """(images x tiles, width, rows, columns) -> (images, width, *grid), the mean of the tiles that cover each patch."""
    tile = maps.shape[2:]
    step = tile[0] // 2, tile[1] // 2
    columns = rearrange(maps, "(image tile) c h w -> image (c h w) tile", image=images)
    coverage = F.fold(torch.ones_like(columns[:1, : tile.numel()]), grid, tile, stride=step)
    return F.fold(columns, grid, tile, stride=step) / coverage
