"""What a block's encodings give attention, and how that becomes the bias on each pair of tokens.

A group is what attends together: a whole sequence, or a tile of it. Any leading size of a tensor here may be one.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layout.layout import Layout
from ..layout.offsets import pair_coords, table_index
from ..system.modes import leaf
from .gather import into_tiles


class Position(NamedTuple):
    """At most one of `table` and `row_column_terms` is set. Both are linear in the tokens."""

    angles: Tensor | None = None  # (sequences, tokens, heads, head_dim / 2); zero for prefix tokens
    table: Tensor | None = None  # (sequences, heads, entries), in the order of `layout/offsets.py`
    row_column_terms: Tensor | None = None  # (sequences, heads, tokens, height + width): SAM's term
    pairs: Tensor | None = None  # 4-D and added to the logits as it is: the mask, and a bias on free coordinates


class BiasFactors(NamedTuple):
    """The bias of a `Position`, by group."""

    table: Tensor | None  # (sequences, 1, heads, 1, entries)
    row_column_terms: Tensor | None  # (sequences, groups, heads, queries, height + width)
    key_indicators: Tensor | None  # (sequences, groups, 1, height + width, keys), one at each key's row and column
    pairs: Tensor | None  # (sequences, groups, heads, queries, keys)


@leaf
def position_terms(
    qkv: Tensor, layout: Layout, angles: Tensor | None, bias: Tensor | None, prefix: Tensor | None, reads_queries: bool
) -> Position:
    """Read what the encodings returned.

    `bias` has a value per offset, or without a grid one per pair, or if it `reads_queries` a vector per offset.
    `prefix`, (heads, 3), has a table's values for prefix tokens as query, as key and as both.
    """
    mask = layout.mask
    if bias is None:
        return Position(angles, None, None, mask)
    if reads_queries:
        return Position(angles, None, _row_column_terms(qkv[:, layout.num_prefix :, 0], bias, layout), mask)
    if len(layout.grid) == 0:
        pairs = F.pad(bias, (layout.num_prefix, 0, layout.num_prefix, 0))
        return Position(angles, None, None, pairs if mask is None else pairs + mask)
    table = (bias[None] if layout.grid_sizes is None else bias).flatten(2)
    if prefix is None:
        return Position(angles, F.pad(table, (2, 1)), None, mask)
    as_query, as_key_and_both = prefix.to(table.dtype).expand(table.shape[0], -1, -1).split([1, 2], dim=2)
    return Position(angles, torch.cat((as_key_and_both, table, as_query), dim=2), None, mask)


def sequence_bias(position: Position, layout: Layout, dtype: torch.dtype) -> Tensor | None:
    """(sequences, heads, queries, keys), for a layout without tiles."""
    return without_groups(dense_bias(position, layout, dtype))


def dense_bias(position: Position, layout: Layout, dtype: torch.dtype) -> Tensor | None:
    """(sequences, groups, heads, queries, keys). TorchScript inlines every call of this, so a block makes only one."""
    windows, mask, terms = layout.windows, layout.mask, position.row_column_terms
    copies: int | None = None
    if windows is not None and mask is not None:  # the mask is that of one image's windows
        if terms is None:
            copies = windows.images
        else:  # SAM's term, unlike a table, already differs between images
            position = Position(None, None, terms, mask.repeat(windows.images, 1, 1, 1))
    index = None if position.table is None else table_index(layout)
    bias = multiplied_out(bias_factors(position, layout), index, dtype)
    return bias if bias is None or copies is None else bias.repeat(copies, 1, 1, 1, 1)


def bias_factors(position: Position, layout: Layout) -> BiasFactors:
    """For all queries, or in overlapping windows for those of the tiles."""
    table, terms, pairs, tiles = position.table, position.row_column_terms, position.pairs, layout.tiles
    if table is not None:
        table = table[:, None, :, None]
    key_indicators: Tensor | None = None
    if terms is not None:
        key_indicators = _key_indicators(layout).to(terms.dtype)
        terms = terms[:, None] if tiles is None else into_tiles(terms.transpose(1, 2), layout)
    if tiles is not None:
        pairs = tiles.mask
    elif pairs is not None:
        pairs = pairs[:, None]
    return BiasFactors(table, terms, key_indicators, pairs)


def multiplied_out(factors: BiasFactors, index: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """The sum on each pair, in the logits' dtype: SDPA misreads a float32 bias beside float64 inputs."""
    table, terms, key_indicators, pairs = factors
    bias: Tensor | None = None
    if table is not None and index is not None:
        bias = _look_up(table, index).to(dtype)
    elif terms is not None and key_indicators is not None:
        bias = terms.flatten(2, 3) @ key_indicators[:, :, 0]  # (sequences, groups, heads * queries, keys)
        bias = bias.unflatten(2, terms.shape[2:4]).to(dtype)
    if pairs is None:
        return bias
    return pairs.to(dtype) if bias is None else bias + pairs.to(dtype)


def prefix_bias(position: Position, layout: Layout, dtype: torch.dtype) -> Tensor | None:
    """For the prefix tokens as queries, (sequences, heads, 1, tokens). The mask must hide only keys."""
    table, pairs = position.table, position.pairs
    if table is None:
        return None if pairs is None else pairs.to(dtype)
    on_prefix = table[:, :, None, 1:2].expand(-1, -1, -1, layout.num_prefix)
    on_patches = table[:, :, None, -1:].expand(-1, -1, -1, layout.num_patches())
    bias = torch.cat((on_prefix, on_patches), dim=3)
    return (bias if pairs is None else bias + pairs).to(dtype)


def without_groups(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.flatten(1, 2)


def _look_up(table: Tensor, index: Tensor) -> Tensor:
    # All groups read one table, so that its gradient is not made once for each of them.
    sequences = torch.broadcast_tensors(table[:, 0, 0, 0, 0], index[:, 0, 0, 0, 0])[0].shape[0]
    flat_table = table.flatten(1, 3).expand(sequences, -1, -1)  # (sequences, heads, entries)
    flat_index = index.flatten(1)[:, None].expand(sequences, table.shape[2], -1)
    values = flat_table.gather(2, flat_index)
    return values.unflatten(2, [index.shape[1], index.shape[3], index.shape[4]]).transpose(1, 2)


def _row_column_terms(q: Tensor, vectors: Tensor, layout: Layout) -> Tensor:
    """Each query's product with the vector of its offset from every row, and then from every column."""
    height, width = layout.grid
    y, x = layout.patch_coords().chunk(2, dim=2)
    rows, columns = torch.arange(height, device=q.device), torch.arange(width, device=q.device)
    row_vectors = y - rows + (height - 1)
    column_vectors = x - columns + (2 * height - 1 + width - 1)  # they follow the 2 height - 1 for rows
    index = torch.cat((row_vectors, column_vectors), dim=2)  # (sequences, patches, height + width)

    products = q.contiguous().flatten(1, 2) @ vectors.transpose(-1, -2)  # a strided q would make many tiny products
    products = products.unflatten(1, q.shape[1:3]).transpose(2, 3)  # (sequences, patches, vectors, heads)
    sequences, patches = torch.arange(q.shape[0], device=q.device), torch.arange(index.shape[1], device=q.device)
    # Unlike a gather, indexing does not keep the products for the backward pass.
    terms = products[sequences[:, None, None], patches[:, None], index].permute(0, 3, 1, 2).contiguous()
    return F.pad(terms, (0, 0, layout.num_prefix, 0)) if layout.num_prefix > 0 else terms


def _key_indicators(layout: Layout) -> Tensor:
    coords = pair_coords(layout)[1][:, :, None, None]
    places = [torch.arange(side, device=coords.device)[:, None] for side in layout.grid]
    is_on = torch.cat([place == coords[..., axis] for axis, place in enumerate(places)], dim=3)
    return F.pad(is_on.float(), (layout.num_prefix, 0)) if layout.num_prefix > 0 else is_on
