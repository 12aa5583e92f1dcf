"""A ViT's overlapping windows: each tile of patches, half a window wide, attends to the window around it.

Windows move inwards at the edges, so every patch sees a whole one, and a grid that fits one is seen whole.
Prefix tokens see, and are seen by, all tokens.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from .grid import own_side


def window_start(at: Tensor, side: Tensor, window: int) -> Tensor:
    """Along one axis, the first key of the patches at these coordinates."""
    tile = (window + 1) // 2
    centred = at // tile * tile - (window - tile) // 2
    return torch.minimum(centred, side - window).clamp(min=0)


def reach_mask(coords: Tensor, grid: list[int], extents: Tensor | None, window: list[int], num_prefix: int) -> Tensor:
    """(sequences or 1, 1, tokens, tokens), to add to the logits."""
    mask = torch.zeros([1], device=coords.device)
    for axis, span in enumerate(window):
        at, side = coords[:, :, axis], own_side(grid, extents, axis, coords.device)
        into_window = at[:, None, :] - window_start(at[:, :, None], side, span)
        mask = torch.where((into_window >= 0) & (into_window < span), mask, float("-inf"))
    return F.pad(mask, (num_prefix, 0, num_prefix, 0))[:, None]


def tiles(grid: list[int], window: list[int]) -> list[tuple[tuple[slice, slice], ...]]:
    """Each tile's spans of queries and of keys, for each axis. Tiles that share a window are joined."""
    axes = []
    for side, span in zip(grid, window, strict=True):
        at = torch.arange(side, device="cpu")
        starts, sizes = window_start(at, at.new_tensor(side), span).unique_consecutive(return_counts=True)
        spans = zip(starts.tolist(), sizes.tolist(), sizes.cumsum(0).tolist(), strict=True)
        axes.append([(slice(end - size, end), slice(start, start + span)) for start, size, end in spans])
    return list(itertools.product(*axes))
