"""Position as data: where the tokens are, and who sees whom."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .grid import grid_coords, ravel, unravel, volume
from .masks import additive, as_logits, without_blind_rows
from .modes import is_dynamic, is_readable, leaf


class Keys(NamedTuple):
    """What each tile of queries sees in overlapping windows: the prefix tokens, and the window around it."""

    window: list[int]
    token_of_slot: Tensor  # (images, slots, tiles) into the flattened (images, tokens)
    mask: Tensor | None  # (images or 1, tiles, 1, 1, slots), if some slots hold no token
    coords: Tensor  # (images or 1, tiles, slots without the prefix, axes)
    query_coords: Tensor  # (1, tiles, queries, axes)


class Windows(NamedTuple):
    """A gather of tokens into the slots of their windows, the gather back, and one for the keys if those differ."""

    token_of_slot: Tensor  # (windows, slots); with `keys`, (slots, tiles)
    slot_of_token: Tensor  # (tokens,) into the flattened `token_of_slot`
    empty: Tensor | None  # (all slots, 1), true where a slot holds zeros, not a token
    left_out: Tensor | None  # (tokens, 1), true where a token has no slot, and comes back as zeros
    images: int  # how many share the gather; where they differ, the batch is planned as one image
    keys: Keys | None = None


class Layout(NamedTuple):
    """Built once per forward pass, or per stage of a Swin, and handed to every block.

    A sequence is an image's prefix tokens and patches. Where windows do not overlap, it is one window.
    """

    # Where each token is.
    grid: list[int]  # what the encodings are asked about: the patches, or a full window; empty for free coordinates
    coords: Tensor  # (sequences or 1, tokens, axes); on a grid they are integers, which FSDP does not cast
    is_whole: bool  # whether the patches are the whole grid, in row-major order
    num_prefix: int  # class, register and time tokens, which come first, and lie at the origin
    extents: Tensor | None  # (sequences, axes), each image's own grid, if they differ
    real: Tensor | None  # (sequences, tokens), false on padding
    # Who sees whom.
    mask: Tensor | None  # 4-D and added to a sequence's logits, for one image if it is cut up; no row is empty
    blind: Tensor | None = None  # (sequences or 1, heads or 1, queries or 1, 1): the user's mask leaves these no key
    windows: Windows | None = None
    offsets: Tensor | None = None  # each pair's entry in a table, where that is small enough to keep for all blocks


@leaf
def grid_layout(
    x: Tensor, grid: list[int], num_prefix: int, mask: Tensor | None, keep: Tensor | None, extents: Tensor | None = None
) -> Layout:
    """The layout of a whole grid, or of the patches that `keep` picks. `x` gives the batch and the dtype."""
    if len(grid) == 0 or (not is_dynamic(grid) and min(grid) < 1):
        raise ValueError(f"grid must be positive sides, such as (height, width), not {grid}.")
    coords = grid_coords(grid, x.device)[None] if keep is None else unravel(_checked(keep, x, volume(grid)), grid)
    real = None if extents is None else (coords < extents[:, None]).all(dim=2)
    return _layout(x, list(grid), coords, keep is None, num_prefix, mask, extents, real)


def listed_layout(
    x: Tensor, coords: Tensor, real: Tensor, num_prefix: int, mask: Tensor | None, keep: Tensor | None
) -> Layout:
    """The layout of patches that are listed with their places, as in a NaFlex batch, or of those that `keep` picks."""
    coords = coords * real[:, :, None]
    extents = coords.amax(dim=1) + 1
    grid: list[int] = extents.amax(dim=0).tolist()
    if keep is not None:
        keep = _checked(keep, x, coords.shape[1])
        coords, real = coords.take_along_dim(keep[:, :, None], dim=1), real.gather(1, keep)
    return _layout(x, grid, coords, False, num_prefix, mask, extents, real)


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
    return _layout(x, torch.jit.annotate(list[int], []), coords, False, num_prefix, mask, None, None)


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
    user_mask: Tensor | None,
    extents: Tensor | None,
    real: Tensor | None,
) -> Layout:
    if num_prefix > 0:
        coords = F.pad(coords, (0, 0, num_prefix, 0))
        real = None if real is None else torch.cat((real.new_ones([real.shape[0], num_prefix]), real), dim=1)
    padding = None if real is None else additive(real[:, None, None], x)
    if user_mask is None:  # a query with no key left is padding itself, so its output does not count
        mask = None if padding is None else without_blind_rows(padding)[0]
        return Layout(grid, coords, is_whole, num_prefix, extents, real, mask)
    added = as_logits(user_mask, x, coords.shape[1])
    added, blind = without_blind_rows(added if padding is None else added + padding)
    return Layout(grid, coords, is_whole, num_prefix, extents, real, added, blind)


def regrouped(
    layout: Layout, mask: Tensor | None, blind: Tensor | None, windows: Windows | None, offsets: Tensor | None
) -> Layout:
    """The same tokens in the same places. TorchScript has no `_replace`."""
    grid, coords, extents, real = layout.grid, layout.coords, layout.extents, layout.real
    return Layout(grid, coords, layout.is_whole, layout.num_prefix, extents, real, mask, blind, windows, offsets)


def overlapping_keys(layout: Layout) -> Keys | None:
    windows = layout.windows
    return None if windows is None else windows.keys


@leaf
def patch_coords(layout: Layout) -> Tensor:
    return layout.coords[:, layout.num_prefix :] if layout.num_prefix > 0 else layout.coords


@leaf
def real_patches(layout: Layout) -> Tensor | None:
    real = layout.real
    return None if real is None else real[:, layout.num_prefix :]


@leaf
def zero_padding(tokens: Tensor, layout: Layout) -> Tensor:
    """(sequences, tokens, dim), with zeros for the tokens that are not real."""
    real = layout.real
    return tokens if real is None else torch.where(real[:, :, None], tokens, 0)


@leaf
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


def _checked(keep: Tensor, x: Tensor, patches: int) -> Tensor:
    if keep.ndim != 2 or keep.shape[0] != x.shape[0] or keep.dtype not in (torch.int64, torch.int32):
        raise ValueError("keep_indices must be integer patch indices of shape (batch, kept), not a mask.")
    if is_readable(keep) and bool(((keep < 0) | (keep >= patches)).any()):
        raise ValueError(f"keep_indices must lie between 0 and {patches - 1}. To pad them, use 0 and an attn_mask.")
    # A gather checks its indices on their own device, negative ones too, so the host need not wait.
    return torch.arange(patches, device=keep.device).expand(x.shape[0], -1).gather(1, keep.long())
