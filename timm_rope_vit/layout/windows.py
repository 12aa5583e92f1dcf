"""Plan shifted windows: padding, shift and partition become one gather, as does their inverse.

A plan is two tensors of the shape (windows, slots). One holds each slot's token, or -1 if the slot is padding.
The other numbers the regions within which slots see each other, since the shift joins opposite edges.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..system.modes import is_dynamic, leaf
from .gathers import at_least_two, gather_of_patches, gather_of_tokens, patches_at
from .grid import grid_coords, image_side, inside, ravel, unravel, volume
from .layout import Layout
from .masks import additive
from .offsets import with_table_index


@leaf
def shifted_window_layouts(
    x: Tensor,
    window: list[int],
    has_table: bool = False,
    leaks: bool = False,
    grid_sizes: Tensor | None = None,
    always_shifts: bool = False,
) -> list[Layout]:
    """The layouts of a (batch, *sides, dim) map in plain and in shifted windows.

    The grid is always the full window, so on a smaller map an offset keeps its angle and its bias.
    With `leaks`, tokens from opposite edges are masked by -100, which SwinV2's logits can outweigh.
    A side is shifted if it is longer than a window, or with `always_shifts`, at least as long.
    """
    sides, grid = list(x.shape[1:-1]), list(window)
    dynamic = is_dynamic(sides)
    span = grid if dynamic else [min(side, grid[axis]) for axis, side in enumerate(sides)]
    one_window = Layout(grid, grid_coords(span, x.device)[None], span == grid)
    table_index = with_table_index(one_window).table_index if has_table else None

    images, tokens = x.shape[0], volume(sides)
    padding: Tensor | None = None
    if grid_sizes is not None:  # each image has windows of its own, so the batch is planned as one image
        images, tokens = 1, images * tokens
        padding = ~inside(sides, grid_sizes).reshape(-1, 1)

    shift_from = [side if always_shifts else side + 1 for side in grid]
    shifts_a_side = dynamic or any([side >= shift_from[axis] for axis, side in enumerate(sides)])  # noqa: C419
    layouts: list[Layout] = []
    for shifted in [False, True] if shifts_a_side else [False]:
        token_of_slot, region = _plan(sides, span, shift_from if shifted else None, grid_sizes, x.device)
        is_padded = dynamic or grid_sizes is not None or token_of_slot.numel() != tokens
        shifts_a_single_window = shifted and not dynamic and sides == span  # its gather must not be skipped
        empty_slots = token_of_slot < 0 if is_padded or shifts_a_single_window else None
        if empty_slots is not None:  # padding sees only padding
            region = -empty_slots.long() if region is None else region.masked_fill(empty_slots, -1)
        mask = None if region is None else _region_mask(region, leaks and shifted, x)
        windows = gather_of_tokens(token_of_slot, images, tokens, empty_slots, padding)
        layouts.append(one_window.regrouped(mask, windows=windows, table_index=table_index))
    return [layouts[0], layouts[-1]]


@leaf
def in_padded_windows(layout: Layout, window: list[int], x: Tensor) -> Layout:
    """The tokens `x` in SAM's windows, which are not shifted, and are completed with zeros that are attended to."""
    has_user_mask = layout.fully_masked is not None
    is_subset = layout.valid is None and not layout.is_whole_grid
    if has_user_mask or is_subset:
        raise ValueError('window_mode="padded" serves neither attn_mask, keep_indices nor patch dropout.')
    places, _ = _plan(layout.grid, window, None, None, x.device)
    windows = gather_of_patches(patches_at(places[None], layout, x), layout, x)
    return Layout(list(window), grid_coords(window, x.device)[None], windows=windows)


def _region_mask(region: Tensor, leaks: bool, x: Tensor) -> Tensor:
    queries, keys = region[:, None, :, None], region[:, None, None, :]
    mask = additive(queries == keys, x)
    if not leaks:
        return mask
    across_edges = (queries != keys) & (queries >= 0) & (keys >= 0)
    return mask.masked_fill(across_edges, -100.0)


def _plan(
    sides: list[int], span: list[int], shift_from: list[int] | None, grid_sizes: Tensor | None, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """Pad a map to whole windows, and roll it by half a window along each side that reaches `shift_from`."""
    if grid_sizes is None and not is_dynamic(sides):
        return _plan_by_rolling(sides, span, shift_from, device)
    token, region = _plan_by_arithmetic(sides, span, shift_from, grid_sizes, device)
    return token, None if shift_from is None else region


def _plan_by_rolling(
    sides: list[int], span: list[int], shift_from: list[int] | None, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """Do to a map of token numbers what Swin does to its tokens. This takes few operations, but fixed sizes."""
    axes = list(range(len(sides)))
    padded = [side + -side % span[axis] for axis, side in enumerate(sides)]
    numbers = torch.arange(volume(padded), device=device)
    token = numbers[: volume(sides)].view(sides)
    padding: list[int] = []
    for axis, side in enumerate(sides):
        padding = [0, padded[axis] - side] + padding
    token = F.pad(token, padding, value=-1.0) if padded != sides else token
    if shift_from is None:
        return _partition(token, span), None
    shifts = [-(span[axis] // 2) if side >= shift_from[axis] else 0 for axis, side in enumerate(sides)]
    wraps = [numbers[:side] // (side + shifts[axis]) for axis, side in enumerate(padded)]
    region = wraps[0]
    for wrap in wraps[1:]:
        region = wrap.add(region[..., None], alpha=2)
    return _partition(token.roll(shifts, axes), span), _partition(region, span)


def _partition(values: Tensor, span: list[int]) -> Tensor:
    """(*sides) -> (windows, slots)."""
    shape: list[int] = []
    for side in span:
        shape += [values.shape[len(shape) // 2] // side, side]
    windows_first = list(range(0, len(shape), 2)) + list(range(1, len(shape), 2))
    return values.reshape(shape).permute(windows_first).reshape(-1, volume(span))


def _plan_by_arithmetic(
    sides: list[int], span: list[int], shift_from: list[int] | None, grid_sizes: Tensor | None, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The same plan with no branch on a size, for a graph that serves every size, or for each image of a batch."""
    counts = [(side + span[axis] - 1) // span[axis] for axis, side in enumerate(sides)]
    index = torch.arange(at_least_two(volume(counts), sides), device=device)[None, :, None]
    window_coords, slot_coords = unravel(index, counts), grid_coords(span, device)

    is_valid, region = index < volume(counts), torch.zeros_like(index)
    coords: list[Tensor] = []  # each (images, windows, slots)
    for axis, size in enumerate(span):
        at = window_coords[..., axis] * size + slot_coords[:, axis]
        side = image_side(sides, grid_sizes, axis, device)
        if shift_from is not None:
            padded = (side + size - 1) // size * size
            is_valid = is_valid & (at < padded)
            at = at + (side >= shift_from[axis]).long() * (size // 2)
            wraps = (at >= padded).long()
            at = at - wraps * padded
            region = 2 * region + wraps
        is_valid = is_valid & (at < side)
        coords.append(at)

    first = torch.arange(is_valid.shape[0], device=device)[:, None, None] * volume(sides)
    token = (first + ravel(torch.stack(coords, dim=-1), sides)).masked_fill(~is_valid, -1)
    return token.flatten(0, 1), region.expand_as(token).flatten(0, 1)
