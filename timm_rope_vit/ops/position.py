"""What one block's encodings contribute, in the form that attention reads."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .layout import Layout, offset_index
from .reach import reach_mask


class Position(NamedTuple):
    angles: Tensor | None = None  # (sequences or 1, tokens, heads or 1, head_dim / 2); zero for prefix tokens
    table: Tensor | None = None  # (heads or 1, entries), in the order of `offset_index`
    lines: Tensor | None = None  # (sequences, heads, tokens, height + width): a query's bias on each row and column
    pairs: Tensor | None = None  # 4-D, added to the logits as it is


def position_terms(
    layout: Layout, angles: Tensor | None, table: Tensor | None, prefix: Tensor | None, lines: Tensor | None
) -> Position:
    """From the patches' angles, a value per offset, the three values for prefix tokens, and `line_bias`."""
    if angles is not None and layout.num_prefix > 0:
        angles = F.pad(angles, (0, 0, 0, 0, layout.num_prefix, 0))
    if table is not None:
        prefix = table.new_zeros(table.shape[0], 3) if prefix is None else prefix.to(table.dtype)
        table = torch.cat((prefix, table.flatten(1)), dim=1)
    return Position(angles, table, lines, layout.mask)


def line_bias(q: Tensor, vectors: Tensor, layout: Layout) -> Tensor:
    """Each query's product with the vector of its offset from every row, and then from every column."""
    height, width = layout.grid
    y, x = layout.coords[:, :, :1], layout.coords[:, :, 1:]
    rows, columns = torch.arange(height, device=q.device), torch.arange(width, device=q.device)
    index = torch.cat((y - rows + (height - 1), x - columns + (2 * height - 1 + width - 1)), dim=2)
    # (sequences, patches, offsets, heads); with a strided q it would be many tiny products
    products = F.linear(q[:, layout.num_prefix :].contiguous(), vectors).transpose(2, 3)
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
    table, lines, pairs, index = position.table, position.lines, position.pairs, layout.offsets
    terms: list[Tensor] = []
    if table is not None:
        if index is None:
            index = offset_index(layout.coords, layout.coords, layout.grid, layout.num_prefix)
        heads = table.shape[0]
        terms.append(
            table.gather(1, index.flatten().expand(heads, -1)).view([heads] + list(index.shape)).transpose(0, 1)
        )
    if lines is not None:
        terms.append(lines @ lines_of_keys(layout.coords, layout.grid, layout.num_prefix, lines.dtype))
    if pairs is not None:
        terms.append(pairs)
    if len(layout.reach) > 0:
        terms.append(reach_mask(layout.coords, layout.grid, layout.reach, layout.num_prefix))
    total: Tensor | None = None
    for term in terms:
        total = term.to(dtype) if total is None else total + term.to(dtype)
    return total
