"""All that is added to the logits: as factors, which are linear in the tokens, and multiplied out."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .gather import into_tiles
from .layout import Layout, overlapping_keys
from .offsets import pair_coords, pair_entries
from .position import Position


class Bias(NamedTuple):
    """A group is what attends together: a whole sequence, or a tile of it. Any of the leading sizes may be one."""

    table: Tensor | None  # (sequences, 1, heads, 1, entries)
    lines: Tensor | None  # (sequences, groups, heads, queries, height + width)
    key_lines: Tensor | None  # (sequences, groups, 1, height + width, keys), one at each key's row and column
    pairs: Tensor | None  # (sequences, groups, heads, queries, keys)


def factors(position: Position, layout: Layout) -> Bias:
    """For all queries, or in overlapping windows for those of the tiles."""
    table, lines, pairs, keys = position.table, position.lines, position.pairs, overlapping_keys(layout)
    table = None if table is None else table[:, None, :, None]
    key_lines = None if lines is None else _key_lines(layout).to(lines.dtype)
    if keys is None:
        return Bias(
            table, None if lines is None else lines[:, None], key_lines, None if pairs is None else pairs[:, None]
        )
    return Bias(table, None if lines is None else into_tiles(lines.transpose(1, 2), layout), key_lines, keys.mask)


def whole_bias(position: Position, layout: Layout, dtype: torch.dtype) -> Tensor | None:
    entries = layout.offsets
    if entries is None and position.table is not None:
        entries = pair_entries(layout)
    return multiplied_out(factors(position, layout), entries, dtype)


def multiplied_out(bias: Bias, entries: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """(sequences, groups, heads, queries, keys) in the logits' dtype: SDPA misreads float32 beside float64 inputs."""
    table, lines, key_lines, pairs = bias
    term: Tensor | None = None
    if table is not None and entries is not None:
        term = _look_up(table, entries).to(dtype)
    elif lines is not None and key_lines is not None:
        term = (lines.flatten(2, 3) @ key_lines[:, :, 0]).unflatten(2, lines.shape[2:4]).to(dtype)
    if pairs is None:
        return term
    return pairs.to(dtype) if term is None else term + pairs.to(dtype)


def prefix_bias(position: Position, layout: Layout, dtype: torch.dtype) -> Tensor | None:
    """For the prefix tokens as queries, (sequences or 1, heads or 1, 1, tokens). The mask must hide only keys."""
    table, pairs, num_prefix = position.table, position.pairs, layout.num_prefix
    if table is None:
        return None if pairs is None else pairs.to(dtype)
    on_prefix = table[:, :, None, 1:2].expand(-1, -1, -1, num_prefix)
    on_patches = table[:, :, None, -1:].expand(-1, -1, -1, layout.coords.shape[1] - num_prefix)
    bias = torch.cat((on_prefix, on_patches), dim=3)
    return (bias if pairs is None else bias + pairs).to(dtype)


def _key_lines(layout: Layout) -> Tensor:
    coords = pair_coords(layout)[1][:, :, None, None]
    places = [torch.arange(side, device=coords.device)[:, None] for side in layout.grid]
    is_on = torch.cat([place == coords[..., axis] for axis, place in enumerate(places)], dim=3)
    return F.pad(is_on.float(), (layout.num_prefix, 0)) if layout.num_prefix > 0 else is_on


def _look_up(table: Tensor, entries: Tensor) -> Tensor:
    # All groups read one table, so that its gradient is not made once for each of them.
    sequences = torch.broadcast_tensors(table[:, 0, 0, 0, 0], entries[:, 0, 0, 0, 0])[0].shape[0]
    index = entries.flatten(1)[:, None].expand(sequences, table.shape[2], -1)
    values = table.flatten(1, 3).expand(sequences, -1, -1).gather(2, index)
    return values.unflatten(2, [entries.shape[1], entries.shape[3], entries.shape[4]]).transpose(1, 2)
