"""What one block's encodings contribute, in the form that attention reads."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .layout import Layout, offset_index, patch_coords
from .reach import reach_mask


class Position(NamedTuple):
    angles: Tensor | None = None  # (sequences or 1, tokens, heads or 1, head_dim / 2); zero for prefix tokens
    table: Tensor | None = None  # (sequences or 1, heads or 1, entries), in the order of `offset_index`
    lines: Tensor | None = None  # (sequences, heads, tokens, height + width): a query's bias on each row and column
    pairs: Tensor | None = None  # 4-D, added to the logits as it is


def position_terms(
    layout: Layout, angles: Tensor | None, bias: Tensor | None, prefix: Tensor | None, lines: Tensor | None
) -> Position:
    """From the angles, a bias per offset (or without a grid, per pair), the prefix tokens' bias, and `line_bias`."""
    mask = layout.mask
    if bias is None:
        return Position(angles, None, lines, mask)
    if len(layout.grid) == 0:
        pairs = F.pad(bias, (layout.num_prefix, 0, layout.num_prefix, 0))
        return Position(angles, None, lines, pairs if mask is None else pairs + mask)
    table = (bias[None] if layout.extents is None else bias).flatten(2)
    if prefix is None:
        return Position(angles, F.pad(table, (3, 0)), lines, mask)
    return Position(angles, torch.cat((prefix.to(table.dtype).expand(table.shape[0], -1, -1), table), 2), lines, mask)


def as_tables(values: Tensor, grid: list[int], extents: Tensor | None) -> Tensor:
    """(batch or 1, heads, entries) as a bias layer returns them: one table, or with `extents`, one for each image."""
    tables = values.unflatten(2, [2 * side - 1 for side in grid])
    return tables[0] if extents is None else tables.expand([extents.shape[0]] + [-1] * (1 + len(grid)))


def line_bias(q: Tensor, vectors: Tensor, layout: Layout) -> Tensor:
    """Each query's product with the vector of its offset from every row, and then from every column."""
    height, width = layout.grid
    y, x = patch_coords(layout).chunk(2, dim=2)
    rows, columns = torch.arange(height, device=q.device), torch.arange(width, device=q.device)
    index = torch.cat((y - rows + (height - 1), x - columns + (2 * height - 1 + width - 1)), dim=2)
    q = q[:, layout.num_prefix :].contiguous()  # with a strided q it would be many tiny products
    # (sequences, patches, offsets, heads)
    products = (q.flatten(1, 2) @ vectors.transpose(-1, -2)).unflatten(1, q.shape[1:3]).transpose(2, 3)
    sequences, patches = torch.arange(q.shape[0], device=q.device), torch.arange(index.shape[1], device=q.device)
    lines = products[sequences[:, None, None], patches[:, None], index].permute(0, 3, 1, 2)
    return F.pad(lines, (0, 0, layout.num_prefix, 0)).contiguous()


def lines_of_keys(coords: Tensor, grid: list[int], num_prefix: int, dtype: torch.dtype) -> Tensor:
    """(sequences or 1, 1, height + width, tokens), one at each patch's row and column."""
    is_on = [torch.arange(side, device=coords.device)[:, None] == coords[:, None, :, i] for i, side in enumerate(grid)]
    return F.pad(torch.cat(is_on, dim=1).to(dtype), (num_prefix, 0))[:, None]


def for_each_image(bias: Tensor | None, layout: Layout) -> Tensor | None:
    """A bias that holds the mask of one image's windows, repeated for the batch."""
    if bias is None or layout.windows is None or layout.mask is None:
        return bias
    return bias.repeat(layout.images, 1, 1, 1)


def dense_bias(position: Position, layout: Layout, dtype: torch.dtype) -> Tensor | None:
    """All that is added to the logits, in their dtype: SDPA misreads a float32 mask beside float64 inputs."""
    table, lines, pairs, index, real = position.table, position.lines, position.pairs, layout.offsets, layout.real
    terms: list[Tensor] = []
    if table is not None:
        if index is None:
            index = offset_index(patch_coords(layout), patch_coords(layout), layout.grid, layout.num_prefix)
        terms.append(_look_up(table, index))
    if lines is not None:
        terms.append(lines @ lines_of_keys(patch_coords(layout), layout.grid, layout.num_prefix, lines.dtype))
    if pairs is not None:
        terms.append(pairs)
    if len(layout.reach) > 0:
        terms.append(reach_mask(patch_coords(layout), layout.grid, layout.extents, layout.reach, layout.num_prefix))
    if real is not None and layout.mask is None:
        terms.append(torch.where(real, 0.0, float("-inf"))[:, None, None])
    total: Tensor | None = None
    for term in terms:
        total = term.to(dtype) if total is None else total + term.to(dtype)
    return total


def _look_up(table: Tensor, index: Tensor) -> Tensor:
    """(sequences or 1, heads, entries) at (sequences or 1, queries, keys)."""
    sequences = torch.broadcast_tensors(table[:, 0, 0], index[:, 0, 0])[0].shape[0]
    entries = index.flatten(1)[:, None].expand(sequences, table.shape[1], -1)
    return table.expand(sequences, -1, -1).gather(2, entries).unflatten(2, index.shape[1:])
