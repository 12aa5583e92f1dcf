"""Position as data: where the tokens are, and who may see whom."""

from typing import NamedTuple

import torch
from torch import Tensor

from .grid import grid_coords, offset_index, ravel, unravel, volume
from .modes import compute_dtype, current_mode, is_dynamic
from .paths import MAX_DENSE_TOKENS


class Windows(NamedTuple):
    """Where the tokens of a row-major map go, in windows of `slots` tokens each."""

    token_of_slot: Tensor  # (windows, slots); padding repeats a real token, and its output is dropped
    slot_of_token: Tensor  # (tokens,) into the flattened (windows, slots)


class Layout(NamedTuple):
    """Built once per forward pass, or per stage of a Swin, and handed to every block.

    A sequence is what attends together: an image's prefix tokens and patches, or one window.
    Nothing here is rounded when a wrapper such as FSDP casts a block's inputs to the dtype of its weights.
    """

    grid: list[int]  # what the encodings are asked about: the image's patches, or a full window
    coords: Tensor  # (sequences or 1, patches, axes) integer places on that grid
    is_whole: bool  # whether the patches are the whole grid, in row-major order
    num_prefix: int  # class, register and time tokens, which come first and have no place
    offsets: Tensor | None  # the pairs' `offset_index`, where it is small enough to keep for all blocks
    mask: Tensor | None  # 4-D and added to the logits; it leaves every query a key
    blind: Tensor | None  # (sequences or 1, heads or 1, queries or 1, 1): these queries attend to nothing
    windows: Windows | None


def grid_layout(
    x: Tensor,
    grid: list[int],
    num_prefix: int = 0,
    attn_mask: Tensor | None = None,
    keep_indices: Tensor | None = None,
    has_bias: bool = False,
) -> Layout:
    """The layout of a whole grid, or of the patches that `keep_indices` picks. `x` gives the batch and the dtype."""
    if keep_indices is None:
        coords = grid_coords(grid, x.device)[None]
    else:
        coords = unravel(_checked_indices(keep_indices, x.shape[0], volume(grid)), grid)
    mask: Tensor | None = None
    blind: Tensor | None = None
    if attn_mask is not None:
        additive = _additive_mask(attn_mask, x, num_prefix + coords.shape[1])
        # Kernels disagree on a fully masked row, so none reaches them.
        blind = (additive == float("-inf")).all(dim=-1, keepdim=True)
        mask = additive.masked_fill(blind, 0.0)
    offsets = shared_offsets(coords, grid, num_prefix) if has_bias else None
    return Layout(list(grid), coords, keep_indices is None, num_prefix, offsets, mask, blind, None)


def shared_offsets(coords: Tensor, grid: list[int], num_prefix: int, limit: int = MAX_DENSE_TOKENS) -> Tensor | None:
    """An index that may be large is left to the blocks, which mostly do without it."""
    tokens = num_prefix + coords.shape[1]
    return None if is_dynamic([tokens]) or tokens > limit else offset_index(coords, grid, num_prefix)


def take_patches(values: Tensor, layout: Layout) -> Tensor:
    """From one value per place on the grid, (sequences or 1, places, ...), those of the layout's patches."""
    if layout.is_whole:
        return values
    samples = torch.arange(values.shape[0], device=values.device)[:, None]
    return values[samples, ravel(layout.coords, layout.grid)]


def _checked_indices(keep: Tensor, batch: int, patches: int) -> Tensor:
    if keep.ndim != 2 or keep.shape[0] != batch or keep.dtype not in (torch.int64, torch.int32):
        raise ValueError("keep_indices must be integer patch indices of shape (batch, kept), not a mask.")
    if not torch.jit.is_scripting():
        if (
            type(keep) is Tensor
            and keep.is_cpu
            and current_mode() == "eager"
            and ((keep < 0) | (keep >= patches)).any()
        ):
            raise ValueError(
                f"keep_indices must lie between 0 and {patches - 1}, the grid's last patch, but run from {keep.min()} "
                f"to {keep.max()}. To pad them, repeat a real index and hide it with attn_mask."
            )
    # A gather checks its indices on their own device, negative ones too, so the host need not wait.
    return torch.arange(patches, device=keep.device).expand(batch, -1).gather(1, keep.long())


def _additive_mask(mask: Tensor, x: Tensor, tokens: int) -> Tensor:
    shape = [1] * (4 - mask.ndim) + list(mask.shape)
    if not torch.jit.is_tracing():
        if (
            len(shape) > 4
            or shape[0] not in (x.shape[0], 1)
            or shape[2] not in (tokens, 1)
            or shape[3] not in (tokens, 1)
        ):
            raise ValueError(
                f"attn_mask must broadcast to ({x.shape[0]}, heads, {tokens}, {tokens}), prefix tokens included, "
                f"but is {list(mask.shape)}."
            )
    if mask.dtype == torch.bool:
        return additive(mask.reshape(shape), x)
    if not mask.is_floating_point():
        raise ValueError("attn_mask must be boolean (true attends) or floating point (added to the logits).")
    return mask.reshape(shape).to(compute_dtype(x))


def additive(allowed: Tensor, x: Tensor) -> Tensor:
    """A boolean mask as zeros and minus infinities, in the dtype of the logits that `x` will give."""
    return torch.where(allowed, torch.zeros([1], dtype=compute_dtype(x), device=x.device), float("-inf"))
