"""Shifted windows as index arithmetic: padding, shift and partition are one gather, as is their inverse."""

import torch
from torch import Tensor

from .grid import grid_coords, ravel, unravel, volume
from .layout import Layout, Windows, additive, shared_offsets
from .modes import is_dynamic


def window_layouts(x: Tensor, window: list[int], has_bias: bool = False, leak: bool = False) -> list[Layout]:
    """The layouts of a (batch, *sides, dim) map in plain and in shifted windows.

    The grid is always the full window, so on a smaller map an offset keeps its angle and its bias.
    With `leak`, tokens from opposite edges are masked by -100, which SwinV2's logits can outweigh.
    """
    sides, grid = list(x.shape[1:-1]), list(window)
    dynamic = is_dynamic(sides)
    span = grid if dynamic else [min(side, grid[axis]) for axis, side in enumerate(sides)]
    coords = grid_coords(span, x.device)[None]
    offsets = shared_offsets(coords, grid, 0) if has_bias else None
    layouts: list[Layout] = []
    for shifted in [False, True]:
        windows, region = _plan(sides, span, coords, shifted and (dynamic or sides != span))
        mask: Tensor | None = None
        if region is not None:
            queries, keys = region[:, None, :, None], region[:, None, None, :]
            mask = additive(queries == keys, x)
            mask = mask.masked_fill((queries != keys) & (queries >= 0) & (keys >= 0), -100.0) if leak else mask
        layouts.append(Layout(grid, coords, span == grid, 0, [], offsets, mask, None, windows, x.shape[0]))
    return layouts


def in_padded_windows(layout: Layout, window: list[int], has_bias: bool) -> Layout:
    """A whole grid in SAM's windows, which are not shifted, and are completed with zeros that are attended to."""
    if not layout.is_whole or layout.mask is not None:
        raise ValueError('window_mode="padded" serves neither attn_mask, keep_indices nor patch dropout.')
    coords = grid_coords(window, layout.coords.device)[None]
    windows, region = _plan(layout.grid, window, coords, False)
    if region is not None:
        windows = Windows(windows.token_of_slot, windows.slot_of_token, region.reshape(-1, 1) < 0)
    return Layout(window, coords, True, 0, [], shared_offsets(coords, window, 0) if has_bias else None, windows=windows)


def into_windows(x: Tensor, layout: Layout) -> Tensor:
    """(batch, *sides, dim) -> (batch * windows, slots, dim), if the layout has windows."""
    windows = layout.windows
    if windows is None:
        return x
    count, slots = windows.token_of_slot.shape
    tokens = x.flatten(1, -2).index_select(1, windows.token_of_slot.flatten())
    zeroed = windows.zeroed
    tokens = tokens if zeroed is None else tokens.masked_fill(zeroed, 0.0)
    return tokens.reshape(x.shape[0] * count, slots, x.shape[-1])


def out_of_windows(y: Tensor, layout: Layout, x: Tensor) -> Tensor:
    """The inverse of `into_windows(x, layout)`."""
    windows = layout.windows
    if windows is None:
        return y
    slots = y.reshape(x.shape[0], windows.token_of_slot.numel(), x.shape[-1])
    return slots.index_select(1, windows.slot_of_token).reshape(x.shape)


def _plan(sides: list[int], span: list[int], slot_coords: Tensor, shifted: bool) -> tuple[Windows, Tensor | None]:
    """Pad a map to whole windows, then roll it by half a window along each side longer than one.

    The second result, (windows, slots), numbers the regions within which slots see each other, if
    there are several: the roll joins tokens from opposite edges, and padding sees only padding.
    """
    device, dynamic, tokens = slot_coords.device, is_dynamic(sides), volume(sides)
    counts = [(side + span[axis] - 1) // span[axis] for axis, side in enumerate(sides)]
    count = volume(counts)
    if not torch.jit.is_scripting():
        # PyTorch specialises a graph on a length of one. A spare window, whose output is dropped, avoids that.
        count = torch.sym_max(count, 2) if dynamic and not torch.jit.is_tracing() else count  # type: ignore[assignment]
    index = torch.arange(count, device=device)[:, None]
    window_coords = unravel(index, counts)  # (windows, 1, axes)

    is_real, region = index < volume(counts), torch.zeros_like(index)
    coords: list[Tensor] = []  # each (windows, slots)
    for axis, side in enumerate(sides):
        at, padded = window_coords[..., axis] * span[axis] + slot_coords[..., axis], counts[axis] * span[axis]
        if shifted:
            # Decided by a tensor, so that one recorded graph serves maps on both sides of the window's size.
            at = at + (torch.ones_like(index) * side > span[axis]).long() * (span[axis] // 2)
            wraps = (at >= padded).long()
            at, region = at - wraps * padded, 2 * region + wraps
        is_real = is_real & (at < side)
        coords.append(at)

    token = torch.where(is_real, ravel(torch.stack(coords, dim=-1), sides), tokens)  # padding goes past the end
    slots = torch.arange(token.numel(), device=device)
    slot_of_token = torch.zeros([tokens + 1], dtype=torch.long, device=device).scatter(0, token.flatten(), slots)
    needs_mask = dynamic or shifted or token.numel() != tokens
    return Windows(token * is_real, slot_of_token[:-1]), torch.where(is_real, region, -1) if needs_mask else None
