"""Position as data: where the tokens are, and who may see whom."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .grid import grid_coords, ravel, unravel, volume
from .modes import compute_dtype, is_dynamic, is_readable
from .paths import MAX_DENSE_TOKENS
from .reach import reach_mask


class Windows(NamedTuple):
    token_of_slot: Tensor  # (windows, slots) into the row-major map; padding repeats a token, and its output is dropped
    slot_of_token: Tensor  # (tokens,) into the flattened (windows, slots)
    zeroed: Tensor | None = None  # (windows * slots, 1), true where padding is to be zeros, and attended to


class Layout(NamedTuple):
    """Built once per forward pass, or per stage of a Swin, and handed to every block.

    A sequence is what attends together: an image's prefix tokens and patches, or one window.
    """

    grid: list[int]  # what the encodings are asked about: the image's patches, or a full window
    coords: Tensor  # (sequences or 1, patches, axes) places on that grid; integers, which FSDP does not cast
    is_whole: bool  # whether the patches are the whole grid, in row-major order
    num_prefix: int  # class, register and time tokens, which come first and have no place
    reach: list[int]  # the size of overlapping windows, where `mask` does not hold them; else empty
    offsets: Tensor | None = None  # the `offset_index`, where it is small enough to keep for all blocks
    mask: Tensor | None = None  # 4-D and added to the logits, for one image if it has windows; no row is empty
    blind: Tensor | None = None  # (sequences or 1, heads or 1, queries or 1, 1): these queries attend to nothing
    windows: Windows | None = None
    images: int = 1  # how many share `mask`, if it is for windows


def grid_layout(
    x: Tensor, grid: list[int], num_prefix: int, mask: Tensor | None, keep: Tensor | None, has_bias: bool = False
) -> Layout:
    """The layout of a whole grid, or of the patches that `keep` picks. `x` gives the batch and the dtype."""
    if len(grid) != 2 or (not is_dynamic(grid) and min(grid) < 1):
        raise ValueError(f"grid must be a positive (height, width), not {grid}.")
    coords = grid_coords(grid, x.device)[None] if keep is None else unravel(_checked(keep, x, volume(grid)), grid)
    blind: Tensor | None = None
    if mask is not None:
        mask, blind = _without_blind_rows(_as_logits(mask, x, num_prefix + coords.shape[1]))
    offsets = shared_offsets(coords, grid, num_prefix) if has_bias else None
    return Layout(list(grid), coords, keep is None, num_prefix, [], offsets, mask, blind)


def within_reach(layout: Layout, window: list[int]) -> Layout:
    """The same tokens, in the overlapping windows of `reach.py`."""
    grid, coords, mask, blind = layout.grid, layout.coords, layout.mask, layout.blind
    if not is_dynamic(grid) and all([side <= window[axis] for axis, side in enumerate(grid)]):  # noqa: C419
        return layout
    if mask is None:
        return Layout(grid, coords, layout.is_whole, layout.num_prefix, window, layout.offsets)
    mask, newly_blind = _without_blind_rows(mask + reach_mask(coords, grid, window, layout.num_prefix).to(mask.dtype))
    blind = newly_blind if blind is None else blind | newly_blind
    return Layout(grid, coords, layout.is_whole, layout.num_prefix, [], layout.offsets, mask, blind)


def take_patches(values: Tensor, layout: Layout) -> Tensor:
    """From one value per place on the grid, (sequences or 1, places, ...), those of the layout's patches."""
    if layout.is_whole:
        return values
    return values[torch.arange(values.shape[0], device=values.device)[:, None], ravel(layout.coords, layout.grid)]


def offset_index(queries: Tensor, keys: Tensor, grid: list[int], num_prefix: int) -> Tensor:
    """Each pair's entry in a table, (sequences or 1, queries, keys), from the patches' coordinates.

    Entries 0 to 2 are for a prefix token as query, as key and as both. The offsets, query minus key, follow.
    """
    offsets = [2 * side - 1 for side in grid]
    index = (ravel(queries, offsets) + (3 + volume(offsets) // 2))[:, :, None] - ravel(keys, offsets)[:, None, :]
    if num_prefix == 0:
        return index
    index = F.pad(index, (num_prefix, 0), value=1.0)
    prefix_row = 2 * (torch.arange(index.shape[2], device=index.device) < num_prefix).long()
    return torch.cat((prefix_row.expand(index.shape[0], num_prefix, -1), index), dim=1)


def shared_offsets(coords: Tensor, grid: list[int], num_prefix: int, limit: int = MAX_DENSE_TOKENS) -> Tensor | None:
    tokens = num_prefix + coords.shape[1]
    return None if is_dynamic([tokens]) or tokens > limit else offset_index(coords, coords, grid, num_prefix)


def additive(allowed: Tensor, x: Tensor) -> Tensor:
    """A boolean mask as zeros and minus infinities, in the dtype of the logits that `x` will give."""
    return torch.where(allowed, torch.zeros([1], dtype=compute_dtype(x), device=x.device), float("-inf"))


def _without_blind_rows(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Kernels disagree on a fully masked row, so none reaches them."""
    blind = (mask == float("-inf")).all(dim=-1, keepdim=True)
    return mask.masked_fill(blind, 0.0), blind


def _checked(keep: Tensor, x: Tensor, patches: int) -> Tensor:
    if keep.ndim != 2 or keep.shape[0] != x.shape[0] or keep.dtype not in (torch.int64, torch.int32):
        raise ValueError("keep_indices must be integer patch indices of shape (batch, kept), not a mask.")
    if is_readable(keep) and bool(((keep < 0) | (keep >= patches)).any()):
        raise ValueError(f"keep_indices must lie between 0 and {patches - 1}. To pad them, use 0 and an attn_mask.")
    # A gather checks its indices on their own device, negative ones too, so the host need not wait.
    return torch.arange(patches, device=keep.device).expand(x.shape[0], -1).gather(1, keep.long())


def _as_logits(mask: Tensor, x: Tensor, tokens: int) -> Tensor:
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise ValueError("attn_mask must be boolean (true attends) or floating point (added to the logits).")
    shape = [1] * (4 - mask.ndim) + list(mask.shape)
    if len(shape) > 4 or shape[0] not in (x.shape[0], 1) or shape[2] not in (tokens, 1) or shape[3] not in (tokens, 1):
        raise ValueError(f"attn_mask must broadcast to ({x.shape[0]}, heads, {tokens}, {tokens}), not be {shape}.")
    return (additive(mask, x) if mask.dtype == torch.bool else mask.to(compute_dtype(x))).reshape(shape)
