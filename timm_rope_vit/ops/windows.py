"""Plan shifted windows: padding, shift and partition become one gather, as does their inverse.

A plan is two tensors of the shape (windows, slots). One holds each slot's token, or -1 if the slot is padding.
The other numbers the regions within which slots see each other, since the shift joins opposite edges.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .grid import grid_coords, inside, own_side, ravel, unravel, volume
from .layout import Layout, Windows, onto_grid, real_patches, regrouped, zero_padding
from .masks import additive
from .modes import as_index, is_dynamic, leaf
from .offsets import with_offsets


@leaf
def window_layouts(
    x: Tensor,
    window: list[int],
    has_table: bool = False,
    leak: bool = False,
    extents: Tensor | None = None,
    always_shifts: bool = False,
) -> list[Layout]:
    """The layouts of a (batch, *sides, dim) map in plain and in shifted windows.

    The grid is always the full window, so on a smaller map an offset keeps its angle and its bias.
    With `leak`, tokens from opposite edges are masked by -100, which SwinV2's logits can outweigh.
    A side is shifted if it is longer than a window, or with `always_shifts`, at least as long.
    """
    sides, grid = list(x.shape[1:-1]), list(window)
    dynamic = is_dynamic(sides)
    span = grid if dynamic else [min(side, grid[axis]) for axis, side in enumerate(sides)]
    coords = grid_coords(span, x.device)[None]
    one_window = Layout(grid, coords, span == grid, 0, None, None, None)
    offsets = with_offsets(one_window).offsets if has_table else None
    images, tokens = (x.shape[0], volume(sides)) if extents is None else (1, x.shape[0] * volume(sides))
    left_out = None if extents is None else ~inside(sides, extents).reshape(-1, 1)

    least = [side if always_shifts else side + 1 for side in grid]
    shifts = dynamic or any([side >= least[axis] for axis, side in enumerate(sides)])  # noqa: C419
    layouts: list[Layout] = []
    for shifted in [False, True] if shifts else [False]:
        token, region = _plan(sides, span, least if shifted else None, extents, x.device)
        rolls_one_window = shifted and not dynamic and sides == span  # its gather, too, must not be skipped
        empty = token < 0 if dynamic or extents is not None or token.numel() != tokens or rolls_one_window else None
        if empty is not None:  # padding sees only padding
            region = -empty.long() if region is None else region.masked_fill(empty, -1)
        mask = None if region is None else _region_mask(region, leak and shifted, x)
        layouts.append(regrouped(one_window, mask, None, gathers(token, images, tokens, empty, left_out), offsets))
    return [layouts[0], layouts[-1]]


@leaf
def in_padded_windows(layout: Layout, window: list[int], x: Tensor) -> Layout:
    """The tokens `x` in SAM's windows, which are not shifted, and are completed with zeros that are attended to."""
    if layout.blind is not None or (layout.real is None and not layout.is_whole):
        raise ValueError('window_mode="padded" serves neither attn_mask, keep_indices nor patch dropout.')
    places, _ = _plan(layout.grid, window, None, None, x.device)
    windows = gathers_of_patches(patches_at(places[None], layout, x), layout, x)
    return Layout(list(window), grid_coords(window, x.device)[None], True, 0, None, None, None, None, windows)


def is_full(layout: Layout) -> bool:
    """Whether every image has a patch at every place, in order."""
    return layout.is_whole and layout.real is None


def patches_at(places: Tensor, layout: Layout, x: Tensor) -> Tensor:
    """Which real patch of each image lies at (images or 1, ...) places of the grid. -1 stands for none, in both."""
    if is_full(layout):
        return places
    numbers = torch.arange(x.shape[1], device=x.device) + (1 - layout.num_prefix)
    numbers = zero_padding(numbers[None, :, None].expand(x.shape[0], -1, -1), layout)[:, layout.num_prefix :]
    on_grid = F.pad(onto_grid(numbers, layout)[:, :, 0], (1, 0))
    index = (places + 1).flatten(1).expand(x.shape[0], -1)
    return on_grid.gather(1, index).unflatten(1, places.shape[1:]) - 1


def gathers_of_patches(patch: Tensor, layout: Layout, x: Tensor) -> Windows:
    """From `patches_at`, for places that hold each patch once."""
    images, patches, real = x.shape[0], x.shape[1] - layout.num_prefix, real_patches(layout)
    if is_full(layout):
        has_empty = is_dynamic(layout.grid) or patch.numel() != patches
        return gathers(patch[0], images, patches, patch < 0 if has_empty else None, None)
    first = torch.arange(images, device=x.device)[:, None, None] * patches
    token = torch.where(patch < 0, patch, patch + first).flatten(0, 1)
    return gathers(token, 1, images * patches, token < 0, None if real is None else ~real.reshape(-1, 1))


def at_least_two(count: int, sides: list[int]) -> int:
    """PyTorch specialises a graph on a length of one. A spare window, all padding, avoids that."""
    if not torch.jit.is_scripting():
        if is_dynamic(sides) and not torch.jit.is_tracing():
            return torch.sym_max(count, 2)  # type: ignore[return-value]
    return count


def _region_mask(region: Tensor, leak: bool, x: Tensor) -> Tensor:
    queries, keys = region[:, None, :, None], region[:, None, None, :]
    mask = additive(queries == keys, x)
    return mask.masked_fill((queries != keys) & (queries >= 0) & (keys >= 0), -100.0) if leak else mask


def gathers(token: Tensor, images: int, tokens: int, empty: Tensor | None, left_out: Tensor | None) -> Windows:
    slots, token = torch.arange(token.numel(), device=token.device), as_index(token)
    if empty is None:
        return Windows(token, slots.scatter(0, token.flatten(), slots), None, None, images)
    slot_of_token = as_index(slots.new_zeros([1 + tokens])).scatter(0, token.flatten() + 1, slots)[1:]
    return Windows(as_index(token.clamp(min=0)), slot_of_token, empty.reshape(-1, 1), left_out, images)


def _plan(
    sides: list[int], span: list[int], least: list[int] | None, extents: Tensor | None, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """Pad a map to whole windows, and roll it by half a window along each side that reaches `least`, if given."""
    if extents is None and not is_dynamic(sides):
        return _plan_by_rolling(sides, span, least, device)
    token, region = _plan_by_arithmetic(sides, span, least, extents, device)
    return token, None if least is None else region


def _plan_by_rolling(
    sides: list[int], span: list[int], least: list[int] | None, device: torch.device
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
    if least is None:
        return _partition(token, span), None
    shifts = [-(span[axis] // 2) if side >= least[axis] else 0 for axis, side in enumerate(sides)]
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
    sides: list[int], span: list[int], least: list[int] | None, extents: Tensor | None, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The same plan with no branch on a size, for a graph that serves every size, or for each image of a batch."""
    counts = [(side + span[axis] - 1) // span[axis] for axis, side in enumerate(sides)]
    index = torch.arange(at_least_two(volume(counts), sides), device=device)[None, :, None]
    window_coords, slot_coords = unravel(index, counts), grid_coords(span, device)

    is_real, region = index < volume(counts), torch.zeros_like(index)
    coords: list[Tensor] = []  # each (images, windows, slots)
    for axis, size in enumerate(span):
        at, side = window_coords[..., axis] * size + slot_coords[:, axis], own_side(sides, extents, axis, device)
        if least is not None:
            padded = (side + size - 1) // size * size
            is_real = is_real & (at < padded)
            at = at + (side >= least[axis]).long() * (size // 2)
            wraps = (at >= padded).long()
            at, region = at - wraps * padded, 2 * region + wraps
        is_real = is_real & (at < side)
        coords.append(at)

    first = torch.arange(is_real.shape[0], device=device)[:, None, None] * volume(sides)
    token = (first + ravel(torch.stack(coords, dim=-1), sides)).masked_fill(~is_real, -1)
    return token.flatten(0, 1), region.expand_as(token).flatten(0, 1)
