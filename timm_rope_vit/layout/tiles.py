"""Plan a ViT's overlapping windows: each tile of patches, half a window wide, attends to the window around it.

Windows move inwards at the edges, so every patch sees a whole one, and a grid that fits one is seen whole.
Prefix tokens see, and are seen by, all tokens.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..system.modes import is_dynamic, is_readable, leaf
from .gathers import at_least_two, gather_of_patches, patches_at
from .grid import grid_coords, image_sides, ravel, unravel, volume
from .layout import Layout, Tiles
from .masks import additive, open_fully_masked_rows


@leaf
def in_overlapping_windows(layout: Layout, window: list[int], x: Tensor) -> Layout:
    """The same tokens `x`, in tiles. Under a user's mask, which is dense anyway, the windows join that mask."""
    grid = layout.grid
    dynamic = is_dynamic(grid)
    fits = [not dynamic and side <= window[axis] for axis, side in enumerate(grid)]
    if all(fits):
        return layout
    if layout.fully_masked is not None:
        return _as_mask(layout, window, x)
    tile = [side if fits[axis] else (window[axis] + 1) // 2 for axis, side in enumerate(grid)]
    span = [side if fits[axis] else window[axis] for axis, side in enumerate(grid)]
    tile_counts = [(side + tile[axis] - 1) // tile[axis] for axis, side in enumerate(grid)]

    tile_numbers = torch.arange(at_least_two(volume(tile_counts), grid), device=x.device)
    corners = unravel(tile_numbers[None], tile_counts) * image_sides(tile, None, x.device)  # (1, tiles, axes)
    query_coords = corners[:, :, None] + grid_coords(tile, x.device)
    key_coords = _window_corners(corners, layout, window)[:, :, None] + grid_coords(span, x.device)
    sides = image_sides(grid, None, x.device)

    # On a whole grid, padding is a query like any other, so that all images share one gather.
    query_layout = Layout(grid, layout.coords, True, layout.num_prefix) if layout.is_whole_grid else layout
    query_patches = patches_at(_places(query_coords, grid, sides), query_layout, x)  # (images or 1, tiles, slots)
    if not layout.is_whole_grid and _repeats_a_place(query_patches, layout):
        return _as_mask(layout, window, x)
    queries = gather_of_patches(query_patches.transpose(1, 2).contiguous(), query_layout, x)

    key_tokens = _after_prefix(patches_at(_places(key_coords, grid, sides), layout, x), layout.num_prefix)
    mask: Tensor | None = None
    if dynamic or not layout.is_dense():
        mask = open_fully_masked_rows(additive(key_tokens >= 0, x))[0][:, :, None, None]
    first_token = torch.arange(x.shape[0], device=x.device)[:, None, None] * x.shape[1]
    key_of_slot = (key_tokens.clamp(min=0).transpose(1, 2) + first_token).contiguous()
    return layout.regrouped(layout.mask, tiles=Tiles(window, queries, query_coords, key_of_slot, key_coords, mask))


@leaf
def tiles_as_mask(layout: Layout, x: Tensor) -> Layout:
    """The same windows as a mask over all pairs of tokens, for those who want to see the weights."""
    tiles = layout.tiles
    return layout if tiles is None else _as_mask(layout, tiles.window, x)


def _window_corners(coords: Tensor, layout: Layout, window: list[int]) -> Tensor:
    """The first key of the patches at `coords`, (sequences or 1, patches, axes)."""
    span = image_sides(window, None, coords.device)
    tile = (span + 1) // 2
    centred = coords // tile * tile - (span - tile) // 2
    last = image_sides(layout.grid, layout.grid_sizes, coords.device) - span
    return torch.minimum(centred, last).clamp(min=0)


def _places(coords: Tensor, grid: list[int], sides: Tensor) -> Tensor:
    """Row-major indices, with -1 beyond the grid."""
    return ravel(coords, grid).masked_fill((coords >= sides).any(dim=-1), -1)


def _after_prefix(patches: Tensor, num_prefix: int) -> Tensor:
    """(images or 1, tiles, slots): the prefix tokens, and then the tokens of these patches."""
    if num_prefix == 0:
        return patches
    prefix = torch.arange(num_prefix, device=patches.device).expand(patches.shape[0], patches.shape[1], -1)
    return torch.cat((prefix, torch.where(patches < 0, patches, patches + num_prefix)), dim=2)


def _repeats_a_place(query_patches: Tensor, layout: Layout) -> bool:
    """A tile has one slot for each place. Where the host would have to wait for the answer, a repeat is an error."""
    images, tokens = layout.coords.shape[:2]
    valid = layout.valid
    placed = (query_patches >= 0).sum() + images * layout.num_prefix
    is_complete = placed == images * tokens if valid is None else placed == valid.sum()
    if is_readable(is_complete):
        return not bool(is_complete)
    torch._assert_async(is_complete, "With window_size, patches that share a place need an attn_mask.")
    return False


def _as_mask(layout: Layout, window: list[int], x: Tensor) -> Layout:
    coords = layout.patch_coords()
    corners = _window_corners(coords, layout, window)
    sees = torch.ones([1], dtype=torch.bool, device=x.device)
    for axis, span in enumerate(window):
        keys, first = coords[:, None, :, axis], corners[:, :, None, axis]
        sees = sees & (keys >= first) & (keys < first + span)
    window_mask = F.pad(additive(sees, x), (layout.num_prefix, 0, layout.num_prefix, 0))[:, None]

    earlier_mask, already_masked = layout.mask, layout.fully_masked
    mask, fully_masked = open_fully_masked_rows(window_mask if earlier_mask is None else window_mask + earlier_mask)
    return layout.regrouped(mask, fully_masked if already_masked is None else fully_masked | already_masked)
