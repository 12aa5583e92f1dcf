"""Position as data: where the tokens are, and who may see whom."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .grid import grid_coords, ravel, unravel, volume
from .masks import additive, as_logits, without_blind_rows
from .modes import is_dynamic, is_readable
from .paths import MAX_DENSE_TOKENS
from .reach import reach_mask


class Windows(NamedTuple):
    """A gather from an image's tokens into the slots of its windows, and the gather back."""

    token_of_slot: Tensor  # (windows, slots)
    slot_of_token: Tensor  # (tokens,) into the flattened (windows, slots)
    empty: Tensor | None = None  # (windows * slots, 1), true where a slot holds zeros, not a token
    left_out: Tensor | None = None  # (tokens, 1), true where a token has no slot, and comes back as zeros


class Layout(NamedTuple):
    """Built once per forward pass, or per stage of a Swin, and handed to every block.

    A sequence is what attends together: an image's prefix tokens and patches, or one window.
    """

    grid: list[int]  # what the encodings are asked about: the patches, or a full window; empty for free coordinates
    coords: Tensor  # (sequences or 1, tokens, axes); on a grid they are integers, which FSDP does not cast
    is_whole: bool  # whether the patches are the whole grid, in row-major order
    num_prefix: int  # class, register and time tokens, which come first, and lie at the origin
    reach: list[int]  # the size of overlapping windows, where `mask` does not hold them; else empty
    offsets: Tensor | None = None  # the `offset_index`, where it is small enough to keep for all blocks
    mask: Tensor | None = None  # 4-D and added to the logits, for one image if it has windows; no row is empty
    blind: Tensor | None = None  # (sequences or 1, heads or 1, queries or 1, 1): these queries attend to nothing
    extents: Tensor | None = None  # (sequences, axes), each image's own grid, if they differ
    real: Tensor | None = None  # (sequences, tokens), false on padding; `mask`, if there is one, holds this too
    windows: Windows | None = None
    images: int = 1  # how many share `windows` and `mask`; a batch of mixed sizes is planned as one image


def grid_layout(
    x: Tensor,
    grid: list[int],
    num_prefix: int,
    mask: Tensor | None,
    keep: Tensor | None,
    has_bias: bool = False,
    extents: Tensor | None = None,
) -> Layout:
    """The layout of a whole grid, or of the patches that `keep` picks. `x` gives the batch and the dtype."""
    if len(grid) == 0 or (not is_dynamic(grid) and min(grid) < 1):
        raise ValueError(f"grid must be positive sides, such as (height, width), not {grid}.")
    coords = grid_coords(grid, x.device)[None] if keep is None else unravel(_checked(keep, x, volume(grid)), grid)
    real = None if extents is None else (coords < extents[:, None]).all(dim=2)
    if keep is not None and real is not None and mask is None:
        mask = x.new_zeros([1])  # only padding may be kept, and a mask finds the queries left without a key
    return _layout(x, list(grid), coords, keep is None, num_prefix, mask, has_bias, extents, real)


def listed_layout(
    x: Tensor, coords: Tensor, real: Tensor, num_prefix: int, mask: Tensor | None, keep: Tensor | None, has_bias: bool
) -> Layout:
    """The layout of patches that are listed with their places, as in a NaFlex batch, or of those that `keep` picks."""
    coords = coords * real[:, :, None]
    extents = coords.amax(dim=1) + 1
    grid: list[int] = extents.amax(dim=0).tolist()
    if keep is not None:
        keep = _checked(keep, x, coords.shape[1])
        coords, real = coords.take_along_dim(keep[:, :, None], dim=1), real.gather(1, keep)
        mask = x.new_zeros([1]) if mask is None else mask  # as in `grid_layout`
    return _layout(x, grid, coords, False, num_prefix, mask, has_bias, extents, real)


def free_layout(x: Tensor, coords: Tensor, num_prefix: int, mask: Tensor | None) -> Layout:
    """The layout of tokens that lie on no grid."""
    if coords.ndim != 3 or coords.shape[0] not in (x.shape[0], 1):
        raise ValueError(f"coords must have the shape ({x.shape[0]} or 1, tokens, axes), not {list(coords.shape)}.")
    if not coords.is_floating_point():
        coords = coords.long()  # differences of narrow or unsigned integers would wrap around
    elif coords.element_size() < 4:
        coords = coords.float()
    # Without prefix tokens only differences count, and far from the origin angles would lose their precision.
    if num_prefix == 0 and coords.shape[1] > 0:
        coords = coords - _place_of_a_key(x, coords, mask)[:, None]
    return _layout(x, torch.jit.annotate(list[int], []), coords, False, num_prefix, mask, False, None, None)


def _place_of_a_key(x: Tensor, coords: Tensor, mask: Tensor | None) -> Tensor:
    """(sequences or 1, axes), of a token that the mask does not hide, since padding may lie anywhere."""
    if mask is None:
        return coords[:, 0]
    sequences = torch.arange(coords.shape[0], device=coords.device)
    least_masked = as_logits(mask, x, coords.shape[1]).amax(dim=[1, 2]).argmax(dim=1)
    return coords[sequences, least_masked.expand(x.shape[0])[sequences]]


def _layout(
    x: Tensor,
    grid: list[int],
    coords: Tensor,
    is_whole: bool,
    num_prefix: int,
    mask: Tensor | None,
    has_bias: bool,
    extents: Tensor | None,
    real: Tensor | None,
) -> Layout:
    offsets = shared_offsets(coords, grid, num_prefix) if has_bias else None
    if num_prefix > 0:
        coords = F.pad(coords, (0, 0, num_prefix, 0))
        real = None if real is None else torch.cat((real.new_ones([real.shape[0], num_prefix]), real), dim=1)
    blind: Tensor | None = None
    if mask is not None:
        mask = as_logits(mask, x, coords.shape[1])
        mask, blind = without_blind_rows(mask if real is None else mask + additive(real[:, None, None], x))
    return Layout(grid, coords, is_whole, num_prefix, [], offsets, mask, blind, extents, real)


def within_reach(layout: Layout, window: list[int], x: Tensor) -> Layout:
    """The same tokens, in the overlapping windows of `reach.py`."""
    grid, coords, is_whole, num_prefix, _, offsets, mask, blind, extents, real, _, _ = layout
    if not is_dynamic(grid) and all([side <= window[axis] for axis, side in enumerate(grid)]):  # noqa: C419
        return layout
    if mask is None and real is not None and not is_whole:  # a window may hold none of the listed patches
        mask = additive(real[:, None, None], x)
    if mask is None:
        return Layout(grid, coords, is_whole, num_prefix, window, offsets, None, None, extents, real)
    reach = reach_mask(patch_coords(layout), grid, extents, window, num_prefix)
    mask, newly_blind = without_blind_rows(mask + reach.to(mask.dtype))
    blind = newly_blind if blind is None else blind | newly_blind
    return Layout(grid, coords, is_whole, num_prefix, [], offsets, mask, blind, extents, real)


def patch_coords(layout: Layout) -> Tensor:
    return layout.coords[:, layout.num_prefix :]


def real_patches(layout: Layout) -> Tensor | None:
    real = layout.real
    return None if real is None else real[:, layout.num_prefix :]


def zero_padding(tokens: Tensor, layout: Layout) -> Tensor:
    """(sequences, tokens, dim), with zeros for the tokens that are not real."""
    real = layout.real
    return tokens if real is None else torch.where(real[:, :, None], tokens, 0)


def take_patches(values: Tensor, layout: Layout) -> Tensor:
    """From one value per place on the grid, (sequences or 1, places, ...), those of the layout's patches."""
    if layout.is_whole:
        return values
    sequences = torch.arange(values.shape[0], device=values.device)[:, None]
    return values[sequences, ravel(patch_coords(layout), layout.grid)]


def onto_grid(values: Tensor, layout: Layout) -> Tensor:
    """The inverse of `take_patches`, for (sequences, patches, dim). Places without a real patch get zeros."""
    if layout.is_whole:
        return values
    places, real = volume(layout.grid), real_patches(layout)
    index = ravel(patch_coords(layout), layout.grid)
    index = index if real is None else torch.where(real, index, places)  # padding goes past the end
    zeros = values.new_zeros([values.shape[0], places + 1, values.shape[2]])
    return zeros.scatter(1, index[:, :, None].expand_as(values), values)[:, :-1]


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


def _checked(keep: Tensor, x: Tensor, patches: int) -> Tensor:
    if keep.ndim != 2 or keep.shape[0] != x.shape[0] or keep.dtype not in (torch.int64, torch.int32):
        raise ValueError("keep_indices must be integer patch indices of shape (batch, kept), not a mask.")
    if is_readable(keep) and bool(((keep < 0) | (keep >= patches)).any()):
        raise ValueError(f"keep_indices must lie between 0 and {patches - 1}. To pad them, use 0 and an attn_mask.")
    # A gather checks its indices on their own device, negative ones too, so the host need not wait.
    return torch.arange(patches, device=keep.device).expand(x.shape[0], -1).gather(1, keep.long())
