"""Each pair's entry in a bias table, as the difference of one number per query and one per key.

A table's entries are: a prefix token as key, as both, then every offset (query minus key), then one as query.
"""

import torch.nn.functional as F
from torch import Tensor

from ..system.modes import as_index, is_dynamic, leaf
from .grid import ravel, volume
from .layout import Layout


def pair_coords(layout: Layout) -> tuple[Tensor, Tensor]:
    """The places of the patches among the queries and among the keys, each (sequences or 1, groups, slots, axes)."""
    tiles = layout.tiles
    if tiles is not None:
        return tiles.query_coords, tiles.key_coords
    coords = layout.patch_coords()[:, None]
    return coords, coords


def pair_numbers(layout: Layout) -> tuple[Tensor, Tensor]:
    """(sequences or 1, groups, 1, queries, 1) and (sequences or 1, groups, 1, 1, keys)."""
    query_coords, key_coords = pair_coords(layout)
    table_shape = [2 * side - 1 for side in layout.grid]
    offsets = volume(table_shape)
    far = 2 * offsets + 3  # prefix tokens get zero, whose difference from a patch's lies beyond the table
    queries = ravel(query_coords, table_shape) + (1 + offsets // 2 - far)
    keys = ravel(key_coords, table_shape) - far
    if layout.num_prefix > 0:
        keys = F.pad(keys, (layout.num_prefix, 0))
        if layout.tiles is None:  # prefix tokens are no tile's queries
            queries = F.pad(queries, (layout.num_prefix, 0))
    return (queries + 1)[:, :, None, :, None], keys[:, :, None, None, :]


def index_of_numbers(queries: Tensor, keys: Tensor, entries: int) -> Tensor:
    """From `pair_numbers`, into a table of this many entries."""
    return as_index((queries - keys).clamp(0, entries - 1))


def table_index(layout: Layout) -> Tensor:
    """(sequences or 1, groups, 1, queries, keys)."""
    kept = layout.table_index
    if kept is not None:
        return kept
    queries, keys = pair_numbers(layout)
    return index_of_numbers(queries, keys, 3 + volume([2 * side - 1 for side in layout.grid]))


@leaf
def with_table_index(layout: Layout) -> Layout:
    """Keep the index for all blocks, unless it is so large that attention will look its bias up in chunks."""
    queries, keys = pair_coords(layout)
    pairs = keys.shape[1] * queries.shape[2] * keys.shape[2]
    max_pairs = 600 * 600 if keys.is_cpu else 1 << 25
    if len(layout.grid) == 0 or is_dynamic([pairs]) or pairs > max_pairs:
        return layout
    return layout.regrouped(layout.mask, layout.fully_masked, layout.windows, layout.tiles, table_index(layout))
