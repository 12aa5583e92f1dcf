"""What one block's encodings contribute, in the form that attention reads."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .layout import Layout, patch_coords
from .modes import leaf


class Position(NamedTuple):
    angles: Tensor | None = None  # (sequences or 1, tokens, heads or 1, head_dim / 2); zero for prefix tokens
    table: Tensor | None = None  # (sequences or 1, heads or 1, entries), in the order of `offsets.py`
    lines: Tensor | None = None  # (sequences, heads, tokens, height + width): a query's bias on each row and column
    pairs: Tensor | None = None  # 4-D, added to the logits as it is


@leaf
def position_terms(
    qkv: Tensor, layout: Layout, angles: Tensor | None, bias: Tensor | None, prefix: Tensor | None, reads_queries: bool
) -> Position:
    """`bias` has a value per offset, or without a grid one per pair, or if it `reads_queries` a vector per offset."""
    mask = layout.mask
    if bias is None:
        return Position(angles, None, None, mask)
    if reads_queries:
        return Position(angles, None, _line_bias(qkv[:, layout.num_prefix :, 0], bias, layout), mask)
    if len(layout.grid) == 0:
        pairs = F.pad(bias, (layout.num_prefix, 0, layout.num_prefix, 0))
        return Position(angles, None, None, pairs if mask is None else pairs + mask)
    table = (bias[None] if layout.extents is None else bias).flatten(2)
    if prefix is None:
        return Position(angles, F.pad(table, (2, 1)), None, mask)
    as_query, as_key_and_both = prefix.to(table.dtype).expand(table.shape[0], -1, -1).split([1, 2], dim=2)
    return Position(angles, torch.cat((as_key_and_both, table, as_query), dim=2), None, mask)


@leaf
def as_tables(values: Tensor, grid: list[int], extents: Tensor | None) -> Tensor:
    """(batch or 1, heads, entries) as a bias layer returns them: one table, or with `extents`, one for each image."""
    tables = values.unflatten(2, [2 * side - 1 for side in grid])
    return tables[0] if extents is None else tables.expand([extents.shape[0]] + [-1] * (1 + len(grid)))


def _line_bias(q: Tensor, vectors: Tensor, layout: Layout) -> Tensor:
    """Each query's product with the vector of its offset from every row, and then from every column."""
    height, width = layout.grid
    y, x = patch_coords(layout).chunk(2, dim=2)
    rows, columns = torch.arange(height, device=q.device), torch.arange(width, device=q.device)
    index = torch.cat((y - rows + (height - 1), x - columns + (2 * height - 1 + width - 1)), dim=2)
    # (sequences, patches * heads, offsets); with a strided q it would be many tiny products
    products = q.contiguous().flatten(1, 2) @ vectors.transpose(-1, -2)
    products = products.unflatten(1, q.shape[1:3]).transpose(2, 3)
    sequences, patches = torch.arange(q.shape[0], device=q.device), torch.arange(index.shape[1], device=q.device)
    # Unlike a gather, indexing does not keep the products for the backward pass.
    lines = products[sequences[:, None, None], patches[:, None], index].permute(0, 3, 1, 2).contiguous()
    return F.pad(lines, (0, 0, layout.num_prefix, 0)) if layout.num_prefix > 0 else lines
