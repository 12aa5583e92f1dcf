"""Plan shifted windows: padding, shift and partition become one gather, as does their inverse.

A plan is two tensors of the shape (windows, slots). One holds each slot's token, or -1 if the slot is padding.
The other numbers the regions within which slots see each other, since the shift joins opposite edges.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .grid import grid_coords, inside, own_side, ravel, unravel, volume
from .layout import Layout, Windows, onto_grid, shared_offsets, zero_padding
from .masks import additive
from .modes import is_dynamic


def window_layouts(
    x: Tensor, window: list[int], has_bias: bool = False, leak: bool = False, extents: Tensor | None = None
) -> list[Layout]:
    """The layouts of a (batch, *sides, dim) map in plain and in shifted windows.

    The grid is always the full window, so on a smaller map an offset keeps its angle and its bias.
    With `leak`, tokens from opposite edges are masked by -100, which SwinV2's logits can outweigh.
    """
    sides, grid = list(x.shape[1:-1]), list(window)
    dynamic = is_dynamic(sides)
    span = grid if dynamic else [min(side, grid[axis]) for axis, side in enumerate(sides)]
    coords = grid_coords(span, x.device)[None]
    offsets = shared_offsets(coords, grid, 0) if has_bias else None
    images, tokens = (x.shape[0], volume(sides)) if extents is None else (1, x.shape[0] * volume(sides))
    left_out = None if extents is None else ~inside(sides, extents).reshape(-1, 1)

    layouts: list[Layout] = []
    for shifted in [False, True] if dynamic or sides != span else [False]:
        token, region = _plan(sides, span, shifted, extents, x.device)
        empty = token < 0 if dynamic or extents is not None or token.numel() != tokens else None
        if empty is not None:  # padding sees only padding
            region = -empty.long() if region is None else region.masked_fill(empty, -1)
        mask = None if region is None else _region_mask(region, leak and shifted, x)
        windows = _gathers(token, tokens, empty, left_out)
        layouts.append(Layout(grid, coords, span == grid, 0, [], offsets, mask, windows=windows, images=images))
    return [layouts[0], layouts[-1]]


def in_padded_windows(layout: Layout, window: list[int], has_bias: bool, x: Tensor) -> Layout:
    """The tokens `x` in SAM's windows, which are not shifted, and are completed with zeros that are attended to."""
    real = layout.real
    if layout.mask is not None or (real is None and not layout.is_whole):
        raise ValueError('window_mode="padded" serves neither attn_mask, keep_indices nor patch dropout.')
    token, _ = _plan(layout.grid, window, False, None, x.device)
    images, tokens = (x.shape[0], x.shape[1]) if real is None else (1, x.shape[0] * x.shape[1])
    if real is not None:  # look up which real token of the whole batch lies at each place, if any
        numbers = zero_padding(torch.arange(1, tokens + 1, device=x.device).view(x.shape[0], -1, 1), layout)
        token = F.pad(onto_grid(numbers, layout)[:, :, 0], (1, 0))[:, token + 1].flatten(0, 1) - 1
    empty = token < 0 if real is not None or is_dynamic(layout.grid) or token.numel() != tokens else None
    windows = _gathers(token, tokens, empty, None if real is None else ~real.reshape(-1, 1))
    grid = list(window)
    coords = grid_coords(grid, x.device)[None]
    offsets = shared_offsets(coords, grid, 0) if has_bias else None
    return Layout(grid, coords, True, 0, [], offsets, windows=windows, images=images)


def _region_mask(region: Tensor, leak: bool, x: Tensor) -> Tensor:
    queries, keys = region[:, None, :, None], region[:, None, None, :]
    mask = additive(queries == keys, x)
    return mask.masked_fill((queries != keys) & (queries >= 0) & (keys >= 0), -100.0) if leak else mask


def _gathers(token: Tensor, tokens: int, empty: Tensor | None, left_out: Tensor | None) -> Windows:
    slots = torch.arange(token.numel(), device=token.device)
    if empty is None:
        return Windows(token, slots.scatter(0, token.flatten(), slots))
    slot_of_token = slots.new_zeros([1 + tokens]).scatter(0, token.flatten() + 1, slots)[1:]
    return Windows(token.clamp(min=0), slot_of_token, empty.reshape(-1, 1), left_out)


def _plan(
    sides: list[int], span: list[int], shifted: bool, extents: Tensor | None, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """Pad a map to whole windows, and if `shifted`, roll it by half a window along each side longer than one."""
    if extents is None and not is_dynamic(sides):
        return _plan_by_rolling(sides, span, shifted, device)
    token, region = _plan_by_arithmetic(sides, span, shifted, extents, device)
    return token, region if shifted else None


def _plan_by_rolling(
    sides: list[int], span: list[int], shifted: bool, device: torch.device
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
    if not shifted:
        return _partition(token, span), None
    shifts = [-(span[axis] // 2) if side > span[axis] else 0 for axis, side in enumerate(sides)]
    wraps = [numbers[:side] // (side + shifts[axis]) for axis, side in enumerate(padded)]
    region = wraps[0]
    for wrap in wraps[1:]:
        region = wrap.add(region[..., None], alpha=2)
    return _partition(token.roll(shifts, axes), span), _partition(region, span)


def _partition(values: Tensor, span: list[int]) -> Tensor:
    for axis, side in enumerate(span):
        values = values.unfold(axis, side, side)
    return values.reshape(-1, volume(span))


def _plan_by_arithmetic(
    sides: list[int], span: list[int], shifted: bool, extents: Tensor | None, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The same plan with no branch on a size, for a graph that serves every size, or for each image of a batch."""
    counts = [(side + span[axis] - 1) // span[axis] for axis, side in enumerate(sides)]
    count = volume(counts)
    if not torch.jit.is_scripting():
        # PyTorch specialises a graph on a length of one. A spare window, all padding, avoids that.
        count = torch.sym_max(count, 2) if is_dynamic(sides) and not torch.jit.is_tracing() else count  # type: ignore[assignment]
    index = torch.arange(count, device=device)[None, :, None]
    window_coords, slot_coords = unravel(index, counts), grid_coords(span, device)

    is_real, region = index < volume(counts), torch.zeros_like(index)
    coords: list[Tensor] = []  # each (images, windows, slots)
    for axis, size in enumerate(span):
        at, side = window_coords[..., axis] * size + slot_coords[:, axis], own_side(sides, extents, axis, device)
        if shifted:
            padded = (side + size - 1) // size * size
            is_real = is_real & (at < padded)
            at = at + (side > size).long() * (size // 2)
            wraps = (at >= padded).long()
            at, region = at - wraps * padded, 2 * region + wraps
        is_real = is_real & (at < side)
        coords.append(at)

    first = torch.arange(is_real.shape[0], device=device)[:, None, None] * volume(sides)
    token = torch.where(is_real, first + ravel(torch.stack(coords, dim=-1), sides), -1)
    return token.flatten(0, 1), region.expand_as(token).flatten(0, 1)
