"""Move tokens into their windows or tiles, and back."""

import torch
from torch import Tensor

from ..layout.layout import Gather, Layout
from ..system.modes import leaf
from .backend import takes_fast_paths
from .fast.permutation import permute_rows


@leaf
def into_windows(x: Tensor, layout: Layout) -> Tensor:
    """(batch, ..., dim) -> (batch * windows, slots, dim), where each window is a sequence of its own."""
    windows = layout.windows
    if windows is None:
        return x
    count, slots = windows.token_of_slot.shape
    dim = x.shape[-1]
    return _to_slots(x, windows, dim, windows.empty_slots).reshape(windows.images * count, slots, dim)


@leaf
def out_of_windows(y: Tensor, layout: Layout, x: Tensor) -> Tensor:
    """The inverse of `into_windows(x, layout)`."""
    windows = layout.windows
    if windows is None:
        return y
    return _to_tokens(y, windows, x.shape[-1]).reshape(x.shape)


def into_tiles(x: Tensor, layout: Layout) -> Tensor:
    """The patches of (images, tokens, heads, dim) as the queries of tiles, (images, tiles, heads, slots, dim)."""
    tiles = layout.tiles
    assert tiles is not None
    images, _, heads, dim = x.shape
    count, slots = tiles.query_coords.shape[1:3]
    y = _to_slots(x[:, layout.num_prefix :], tiles.queries, heads * dim, None)  # nothing reads an empty slot's output
    return y.reshape(images, slots, count, heads, dim).permute(0, 2, 3, 1, 4)


def out_of_tiles(y: Tensor, layout: Layout) -> Tensor:
    """The inverse of `into_tiles`: (images, patches, heads, dim)."""
    tiles = layout.tiles
    assert tiles is not None
    images, _, heads, _, dim = y.shape
    patches = _to_tokens(y.permute(0, 3, 1, 2, 4), tiles.queries, heads * dim)
    return patches.reshape(images, layout.num_patches(), heads, dim)


def gather_keys(x: Tensor, key_of_slot: Tensor) -> Tensor:
    """As `into_tiles`, where many tiles take a token. An embedding's backward pass sums in float32, in one order."""
    rows = x.reshape(x.shape[0] * x.shape[1], x.shape[2] * x.shape[3])
    return torch.nn.functional.embedding(key_of_slot, rows).unflatten(3, x.shape[2:]).permute(0, 2, 3, 1, 4)


def as_heads(x: Tensor) -> Tensor:
    """(sequences, groups, heads, slots, dim) -> (sequences, slots, groups * heads, dim)."""
    return x.flatten(1, 2).transpose(1, 2)


def as_groups(y: Tensor, groups: int, heads: int) -> Tensor:
    """The inverse of `as_heads`."""
    return y.transpose(1, 2).unflatten(1, [groups, heads])


def bias_of_heads(bias: Tensor | None, q: Tensor) -> Tensor | None:
    """The bias that goes with `as_heads(q)`."""
    return None if bias is None else bias.expand(-1, q.shape[1], q.shape[2], -1, -1).flatten(1, 2)


def _to_slots(x: Tensor, gather: Gather, dim: int, zeroed: Tensor | None) -> Tensor:
    tokens = x.reshape(gather.images, gather.slot_of_token.shape[0], dim)
    if _moves_nothing(gather):
        return tokens
    return _take_rows(tokens, gather.token_of_slot.flatten(), zeroed, gather.slot_of_token, gather.unplaced_tokens)


def _to_tokens(y: Tensor, gather: Gather, dim: int) -> Tensor:
    token_of_slot = gather.token_of_slot.flatten()
    slots = y.reshape(gather.images, token_of_slot.shape[0], dim)
    if _moves_nothing(gather):
        return slots
    return _take_rows(slots, gather.slot_of_token, gather.unplaced_tokens, token_of_slot, gather.empty_slots)


def _moves_nothing(gather: Gather) -> bool:
    """A single full window is never shifted, so its tokens stay where they are."""
    return gather.empty_slots is None and gather.token_of_slot.shape[0] == 1


def _take_rows(x: Tensor, index: Tensor, zeroed: Tensor | None, inverse: Tensor, unused: Tensor | None) -> Tensor:
    """`x[:, index]`, with zeros in the rows `zeroed`. `inverse` and `unused` describe the way back."""
    inputs: list[Tensor | None] = [x]
    if takes_fast_paths(inputs):
        return permute_rows(x, index, zeroed, inverse, unused)
    y = x.index_select(1, index)
    return y if zeroed is None else y.masked_fill(zeroed, 0.0)
