"""Each pair's entry in a bias table, from one number per query and one per key.

A table's entries are: a prefix token as key, as both, then every offset (query minus key), then one as query.
"""

import torch.nn.functional as F
from torch import Tensor

from .grid import ravel, volume
from .layout import Layout, overlapping_keys, patch_coords, regrouped
from .modes import as_index, is_dynamic, leaf
from .paths import max_kept_pairs


def pair_coords(layout: Layout) -> tuple[Tensor, Tensor]:
    """The places of the patches among the queries and among the keys, each (sequences or 1, groups, slots, axes)."""
    keys = overlapping_keys(layout)
    if keys is not None:
        return keys.query_coords, keys.coords
    coords = patch_coords(layout)[:, None]
    return coords, coords


def pair_numbers(layout: Layout) -> tuple[Tensor, Tensor]:
    """(sequences or 1, groups, 1, queries, 1) and (sequences or 1, groups, 1, 1, keys)."""
    query_coords, key_coords = pair_coords(layout)
    offsets = [2 * side - 1 for side in layout.grid]
    far = 2 * volume(offsets) + 3  # prefix tokens get zero, whose difference from a patch's lies beyond the table
    queries = ravel(query_coords, offsets) + (1 + volume(offsets) // 2 - far)
    keys = ravel(key_coords, offsets) - far
    if layout.num_prefix > 0:
        keys = F.pad(keys, (layout.num_prefix, 0))
        if overlapping_keys(layout) is None:
            queries = F.pad(queries, (layout.num_prefix, 0))
    return (queries + 1)[:, :, None, :, None], keys[:, :, None, None, :]


def entries_of(queries: Tensor, keys: Tensor, count: int) -> Tensor:
    """From `pair_numbers`, in a table of `count` entries."""
    return as_index((queries - keys).clamp(0, count - 1))


def pair_entries(layout: Layout) -> Tensor:
    """(sequences or 1, groups, 1, queries, keys)."""
    queries, keys = pair_numbers(layout)
    return entries_of(queries, keys, 3 + volume([2 * side - 1 for side in layout.grid]))


@leaf
def with_offsets(layout: Layout) -> Layout:
    """Keep the entries for all blocks, unless attention will make its bias in parts."""
    queries, keys = pair_coords(layout)
    pairs = keys.shape[1] * queries.shape[2] * keys.shape[2]
    if len(layout.grid) == 0 or is_dynamic([pairs]) or pairs > max_kept_pairs(keys):
        return layout
    return regrouped(layout, layout.mask, layout.blind, layout.windows, pair_entries(layout))
