"""Position as data: where the tokens are, and who sees whom."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..system.modes import is_dynamic, is_readable, leaf
from .grid import grid_coords, ravel, unravel, volume
from .masks import additive, checked_mask, open_fully_masked_rows


class Gather(NamedTuple):
    """The indices that move tokens into the slots of their windows or tiles, and back."""

    token_of_slot: Tensor  # (windows, slots), or (slots, tiles)
    slot_of_token: Tensor  # (tokens,) into the flattened `token_of_slot`
    empty_slots: Tensor | None  # (all slots, 1), true where a slot holds zeros, not a token
    unplaced_tokens: Tensor | None  # (tokens, 1), true where a token has no slot, and comes back as zeros
    images: int  # how many share these indices; where they differ, the batch is planned as one image


class Tiles(NamedTuple):
    """Overlapping windows. Each tile of queries sees the prefix tokens and the window around it."""

    window: list[int]
    queries: Gather
    query_coords: Tensor  # (1, tiles, query slots, axes)
    key_of_slot: Tensor  # (images, key slots, tiles) into the flattened (images, tokens)
    key_coords: Tensor  # (images or 1, tiles, key slots without the prefix, axes)
    mask: Tensor | None  # (images or 1, tiles, 1, 1, key slots), if some slots hold no token


class Layout:
    """Built once per forward pass, or per stage of a Swin, handed to every block, and never changed.

    A sequence is an image's prefix tokens and patches. Where windows do not overlap, it is one window.
    This is a plain class because TorchScript compiles neither a dataclass nor a named tuple's methods.
    """

    def __init__(
        self,
        grid: list[int],
        coords: Tensor,
        is_whole_grid: bool = True,
        num_prefix: int = 0,
        grid_sizes: Tensor | None = None,
        valid: Tensor | None = None,
        mask: Tensor | None = None,
        fully_masked: Tensor | None = None,
        windows: Gather | None = None,
        tiles: Tiles | None = None,
        table_index: Tensor | None = None,
        warp: Tensor | None = None,
    ) -> None:
        # Where each token is.
        self.grid = grid  # what the encodings are asked about: the patches, or a window; empty for free coordinates
        self.coords = coords  # (sequences or 1, tokens, axes)
        self.is_whole_grid = is_whole_grid  # whether the patches are all of the grid, in row-major order
        self.num_prefix = num_prefix  # class, register and time tokens, which come first, and lie at the origin
        self.grid_sizes = grid_sizes  # (sequences, axes), each image's own grid, if they differ
        self.valid = valid  # (sequences, tokens), false on padding
        self.warp = warp  # (2, axes): in training, a shift and then a factor for the coordinates of RoPE
        # Who sees whom.
        self.mask = mask  # 4-D and added to the logits; with `windows`, that of one image. No row is all masked.
        self.fully_masked = fully_masked  # 4-D with one key, true for the queries that the user's mask leaves no key
        self.windows = windows  # Swin's and SAM's, which do not overlap
        self.tiles = tiles  # a ViT's overlapping windows
        self.table_index = table_index  # each pair's entry in a bias table, if small enough to keep for all blocks

    def regrouped(
        self,
        mask: Tensor | None,
        fully_masked: Tensor | None = None,
        windows: Gather | None = None,
        tiles: Tiles | None = None,
        table_index: Tensor | None = None,
    ) -> "Layout":
        """The same tokens in the same places, with another answer to who sees whom."""
        return Layout(
            self.grid,
            self.coords,
            self.is_whole_grid,
            self.num_prefix,
            self.grid_sizes,
            self.valid,
            mask,
            fully_masked,
            windows,
            tiles,
            table_index,
            self.warp,
        )

    def warped(self, warp: Tensor | None) -> "Layout":
        """A copy in which RoPE finds the patches elsewhere."""
        layout = self.regrouped(self.mask, self.fully_masked, self.windows, self.tiles, self.table_index)
        layout.warp = warp
        return layout

    def is_dense(self) -> bool:
        """Whether every image has a patch at every place, in order."""
        return self.is_whole_grid and self.valid is None

    def num_patches(self) -> int:
        return self.coords.shape[1] - self.num_prefix

    def patch_coords(self) -> Tensor:
        return self.coords[:, self.num_prefix :] if self.num_prefix > 0 else self.coords

    def valid_patches(self) -> Tensor | None:
        valid = self.valid  # TorchScript narrows the type only of a local
        return None if valid is None else valid[:, self.num_prefix :]

    def zero_padding(self, tokens: Tensor) -> Tensor:
        """(sequences, tokens, dim), with zeros for the tokens that are not valid."""
        valid = self.valid
        return tokens if valid is None else torch.where(valid[:, :, None], tokens, 0)

    def take_patches(self, values: Tensor) -> Tensor:
        """From one value per place on the grid, (sequences or 1, places, ...), those of the patches."""
        if self.is_whole_grid:
            return values
        sequences = torch.arange(values.shape[0], device=values.device)[:, None]
        return values[sequences, ravel(self.patch_coords(), self.grid)]

    def onto_grid(self, values: Tensor) -> Tensor:
        """The inverse of `take_patches`, for (sequences, patches, dim). Places without a valid patch get zeros."""
        if self.is_whole_grid:
            return values
        places = volume(self.grid)
        index = ravel(self.patch_coords(), self.grid)
        valid = self.valid_patches()
        if valid is not None:
            index = torch.where(valid, index, places)  # padding goes past the end
        zeros = values.new_zeros([values.shape[0], places + 1, values.shape[2]])
        return zeros.scatter(1, index[:, :, None].expand_as(values), values)[:, :-1]


@leaf
def grid_layout(
    x: Tensor,
    grid: list[int],
    num_prefix: int,
    mask: Tensor | None,
    keep: Tensor | None,
    grid_sizes: Tensor | None = None,
) -> Layout:
    """The layout of a whole grid, or of the patches that `keep` picks. `x` gives the batch and the dtype."""
    if len(grid) == 0 or (not is_dynamic(grid) and min(grid) < 1):
        raise ValueError(f"grid must be positive sides, such as (height, width), not {grid}.")
    if keep is None:
        coords = grid_coords(grid, x.device)[None]
    else:
        coords = unravel(_checked_keep_indices(keep, x, volume(grid)), grid)
    valid = None if grid_sizes is None else (coords < grid_sizes[:, None]).all(dim=2)
    return _with_prefix_and_mask(Layout(list(grid), coords, keep is None, 0, grid_sizes, valid), x, num_prefix, mask)


def listed_layout(
    x: Tensor, coords: Tensor, valid: Tensor, num_prefix: int, mask: Tensor | None, keep: Tensor | None
) -> Layout:
    """The layout of patches that are listed with their places, as in a NaFlex batch, or of those that `keep` picks."""
    coords = coords * valid[:, :, None]
    grid_sizes = coords.amax(dim=1) + 1
    grid: list[int] = grid_sizes.amax(dim=0).tolist()
    if keep is not None:
        keep = _checked_keep_indices(keep, x, coords.shape[1])
        coords = coords.take_along_dim(keep[:, :, None], dim=1)
        valid = valid.gather(1, keep)
    return _with_prefix_and_mask(Layout(grid, coords, False, 0, grid_sizes, valid), x, num_prefix, mask)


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
    no_grid: list[int] = []
    return _with_prefix_and_mask(Layout(no_grid, coords, False), x, num_prefix, mask)


def _place_of_a_key(x: Tensor, coords: Tensor, mask: Tensor | None) -> Tensor:
    """(sequences or 1, axes), of a token that the mask does not hide, since padding may lie anywhere."""
    if mask is None:
        return coords[:, 0]
    sequences = torch.arange(coords.shape[0], device=coords.device)
    least_masked = checked_mask(mask, x, coords.shape[1]).amax(dim=[1, 2]).argmax(dim=1)
    return coords[sequences, least_masked.expand(x.shape[0])[sequences]]


def _with_prefix_and_mask(patches: Layout, x: Tensor, num_prefix: int, user_mask: Tensor | None) -> Layout:
    """Put the prefix tokens before the patches, and hide the padding and what the user's mask hides."""
    coords, valid = patches.coords, patches.valid
    if num_prefix > 0:
        coords = F.pad(coords, (0, 0, num_prefix, 0))
        if valid is not None:
            valid = torch.cat((valid.new_ones([valid.shape[0], num_prefix]), valid), dim=1)

    mask = None if valid is None else additive(valid[:, None, None], x)
    fully_masked: Tensor | None = None
    if user_mask is not None:
        added = checked_mask(user_mask, x, coords.shape[1])
        mask, fully_masked = open_fully_masked_rows(added if mask is None else added + mask)
    elif mask is not None:  # a query with no key left is padding itself, so its output does not count
        mask = open_fully_masked_rows(mask)[0]
    return Layout(
        patches.grid, coords, patches.is_whole_grid, num_prefix, patches.grid_sizes, valid, mask, fully_masked
    )


def _checked_keep_indices(keep: Tensor, x: Tensor, patches: int) -> Tensor:
    if keep.ndim != 2 or keep.shape[0] != x.shape[0] or keep.dtype not in (torch.int64, torch.int32):
        raise ValueError("keep_indices must be integer patch indices of shape (batch, kept), not a mask.")
    if is_readable(keep) and bool(((keep < 0) | (keep >= patches)).any()):
        raise ValueError(f"keep_indices must lie between 0 and {patches - 1}. To pad them, use 0 and an attn_mask.")
    # A gather checks its indices on their own device, negative ones too, so the host need not wait.
    return torch.arange(patches, device=keep.device).expand(x.shape[0], -1).gather(1, keep.long())
