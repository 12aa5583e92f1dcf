"""What one block's encodings contribute, in the form that attention reads."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .layout import Layout, offset_index


class Position(NamedTuple):
    angles: Tensor | None  # (sequences or 1, tokens, heads or 1, head_dim / 2); zero for prefix tokens
    table: Tensor | None  # (heads or 1, entries), in the order of `offset_index`
    pairs: Tensor | None  # 4-D, added to the logits as it is


def position_terms(angles: Tensor | None, table: Tensor | None, prefix: Tensor | None, layout: Layout) -> Position:
    """From the patches' angles, a value per offset, and the three values for prefix tokens."""
    if angles is not None and layout.num_prefix > 0:
        angles = F.pad(angles, (0, 0, 0, 0, layout.num_prefix, 0))
    if table is not None:
        prefix = table.new_zeros(table.shape[0], 3) if prefix is None else prefix.to(table.dtype)
        table = torch.cat((prefix, table.flatten(1)), dim=1)
    return Position(angles, table, layout.mask)


def dense_bias(position: Position, layout: Layout, dtype: torch.dtype) -> Tensor | None:
    """All that is added to the logits, in their dtype: SDPA misreads a float32 mask beside float64 inputs."""
    table, pairs, index = position.table, position.pairs, layout.offsets
    if table is None:
        return None if pairs is None else pairs.to(dtype)
    if index is None:
        index = offset_index(layout.coords, layout.grid, layout.num_prefix)
    heads = table.shape[0]
    bias = table.gather(1, index.flatten().expand(heads, -1)).view([heads] + list(index.shape)).transpose(0, 1)
    return bias.to(dtype) if pairs is None else bias.to(dtype) + pairs.to(dtype)
