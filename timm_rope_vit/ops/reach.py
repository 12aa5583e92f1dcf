"""A ViT's overlapping windows: each tile of patches, half a window wide, attends to the window around it.

Windows move inwards at the edges, so every patch sees a whole one, and a grid that fits one is seen whole.
Prefix tokens see, and are seen by, all tokens.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor


def window_start(at: Tensor, side: int, window: int) -> Tensor:
    """Along one axis, the first key of the patches at these coordinates."""
    tile = (window + 1) // 2
    centred = at // tile * tile - (window - tile) // 2
    return torch.minimum(centred, torch.zeros_like(at) + (side - window)).clamp(min=0)


def reach_mask(coords: Tensor, grid: list[int], window: list[int], num_prefix: int) -> Tensor:
    """(sequences or 1, 1, tokens, tokens), to add to the logits."""
    mask = torch.zeros([1], device=coords.device)
    for axis, side in enumerate(grid):
        at = coords[:, :, axis]
        inside = at[:, None, :] - window_start(at, side, window[axis])[:, :, None]
        mask = torch.where((inside >= 0) & (inside < window[axis]), mask, float("-inf"))
    return F.pad(mask, (num_prefix, 0, num_prefix, 0))[:, None]


def tiles(grid: list[int], window: list[int]) -> list[tuple[tuple[slice, slice], ...]]:
    """Each tile's spans of queries and of keys, for each axis. Tiles that share a window are joined."""
    axes = []
    for side, span in zip(grid, window, strict=True):
        starts, sizes = window_start(torch.arange(side, device="cpu"), side, span).unique_consecutive(
            return_counts=True
        )
        spans = zip(starts.tolist(), sizes.tolist(), sizes.cumsum(0).tolist(), strict=True)
        axes.append([(slice(end - size, end), slice(start, start + span)) for start, size, end in spans])
    return list(itertools.product(*axes))
