"""Plan a ViT's overlapping windows: each tile of patches, half a window wide, attends to the window around it.

Windows move inwards at the edges, so every patch sees a whole one, and a grid that fits one is seen whole.
Prefix tokens see, and are seen by, all tokens.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .grid import grid_coords, own_sides, ravel, unravel, volume
from .layout import Keys, Layout, Windows, overlapping_keys, patch_coords, regrouped
from .masks import additive, without_blind_rows
from .modes import is_dynamic, is_readable, leaf
from .windows import at_least_two, gathers_of_patches, is_full, patches_at


@leaf
def in_overlapping_windows(layout: Layout, window: list[int], x: Tensor) -> Layout:
    """The same tokens `x`, in tiles. Under a user's mask, which is dense anyway, the windows join that mask."""
    grid, dynamic = layout.grid, is_dynamic(layout.grid)
    fits = [not dynamic and side <= window[axis] for axis, side in enumerate(grid)]
    if all(fits):
        return layout
    if layout.blind is not None:
        return _masked(layout, window, x)
    tile = [side if fits[axis] else (window[axis] + 1) // 2 for axis, side in enumerate(grid)]
    span = [side if fits[axis] else window[axis] for axis, side in enumerate(grid)]
    counts = [(side + tile[axis] - 1) // tile[axis] for axis, side in enumerate(grid)]

    corners = unravel(torch.arange(at_least_two(volume(counts), grid), device=x.device)[None], counts)
    corners = corners * own_sides(tile, None, x.device)  # (1, tiles, axes)
    query_coords = corners[:, :, None] + grid_coords(tile, x.device)
    key_coords = _window_corners(corners, layout, window)[:, :, None] + grid_coords(span, x.device)
    sides = own_sides(grid, None, x.device)
    # On a whole grid, padding is a query like any other, so that all images share one gather.
    asking = Layout(grid, layout.coords, True, layout.num_prefix, None, None, None) if layout.is_whole else layout
    queries = patches_at(_places(query_coords, grid, sides), asking, x)
    if not layout.is_whole and _repeats_a_place(queries, layout):
        return _masked(layout, window, x)

    token_of_slot, slot_of_token, empty, left_out, images, _ = gathers_of_patches(
        queries.transpose(1, 2).contiguous(), asking, x
    )
    keys = _key_tokens(patches_at(_places(key_coords, grid, sides), layout, x), layout.num_prefix)
    mask = None if is_full(layout) and not dynamic else without_blind_rows(additive(keys >= 0, x))[0][:, :, None, None]
    first = torch.arange(x.shape[0], device=x.device)[:, None, None] * x.shape[1]
    gather = Keys(window, (keys.clamp(min=0).transpose(1, 2) + first).contiguous(), mask, key_coords, query_coords)
    return regrouped(
        layout, layout.mask, None, Windows(token_of_slot, slot_of_token, empty, left_out, images, gather), None
    )


@leaf
def without_tiles(layout: Layout, x: Tensor) -> Layout:
    """The same windows as a mask over all pairs of tokens, for those who want to see the weights."""
    keys = overlapping_keys(layout)
    return layout if keys is None else _masked(layout, keys.window, x)


def _window_corners(coords: Tensor, layout: Layout, window: list[int]) -> Tensor:
    """The first key of the patches at `coords`, (sequences or 1, patches, axes)."""
    span = own_sides(window, None, coords.device)
    tile = (span + 1) // 2
    centred = coords // tile * tile - (span - tile) // 2
    return torch.minimum(centred, own_sides(layout.grid, layout.extents, coords.device) - span).clamp(min=0)


def _places(coords: Tensor, grid: list[int], sides: Tensor) -> Tensor:
    return ravel(coords, grid).masked_fill((coords >= sides).any(dim=-1), -1)


def _key_tokens(patches: Tensor, num_prefix: int) -> Tensor:
    """(images or 1, tiles, slots): the prefix tokens, and then these patches."""
    if num_prefix == 0:
        return patches
    prefix = torch.arange(num_prefix, device=patches.device).expand(patches.shape[0], patches.shape[1], -1)
    return torch.cat((prefix, torch.where(patches < 0, patches, patches + num_prefix)), dim=2)


def _repeats_a_place(queries: Tensor, layout: Layout) -> bool:
    """A tile has one slot for each place. Where the host would have to wait for the answer, a repeat is an error."""
    real, (images, tokens) = layout.real, layout.coords.shape[:2]
    placed = (queries >= 0).sum() + images * layout.num_prefix
    is_complete = placed == images * tokens if real is None else placed == real.sum()
    if is_readable(is_complete):
        return not bool(is_complete)
    torch._assert_async(is_complete, "With window_size, patches that share a place need an attn_mask.")
    return False


def _masked(layout: Layout, window: list[int], x: Tensor) -> Layout:
    coords, num_prefix = patch_coords(layout), layout.num_prefix
    corners = _window_corners(coords, layout, window)
    sees = torch.ones([1], dtype=torch.bool, device=x.device)
    for axis, span in enumerate(window):
        keys, first = coords[:, None, :, axis], corners[:, :, None, axis]
        sees = sees & (keys >= first) & (keys < first + span)
    reach = F.pad(additive(sees, x), (num_prefix, 0, num_prefix, 0))[:, None]
    own_mask, own_blind = layout.mask, layout.blind
    mask, blind = without_blind_rows(reach if own_mask is None else reach + own_mask)
    return regrouped(layout, mask, blind if own_blind is None else blind | own_blind, None, None)
