"""Turn one value per offset into a bias on the logits: whole, or a few rows of queries at a time.

`table` is (heads, 2 H - 1, 2 W - 1), indexed by (query - key) + (H - 1, W - 1). `prefix` is
(heads, 3): a prefix token as query, as key, and with another prefix token.
"""

from itertools import pairwise

import torch
from torch import Tensor

from .attention import attend
from .blockwise import map_blocks
from .eager import allows_fast_paths
from .grid import row_and_column

_MAX_DENSE_TOKENS = 600  # up to here the whole bias is small, and one attention call is fastest
_BLOCK_QUERIES = 192  # enough for the CPU kernel's larger tiles, few enough to stay in cache
_BLOCK_QUERIES_ACCELERATOR = 1024  # fewer launches
_MAX_CPU_BLOCK_BYTES = 24 * 2**20  # glibc maps anything past 32 MiB afresh, and every page of it then faults


def dense_bias(table: Tensor, prefix: Tensor, grid: tuple[int, int], num_prefix: int, keep: Tensor | None) -> Tensor:
    """The bias of every pair of tokens, (1, heads, tokens, tokens); per sample if `keep` picks the patches."""
    height, width = grid
    patches = torch.arange(height * width, device=table.device)[None] if keep is None else keep
    y, x = row_and_column(patches, width)
    position = y * (2 * width - 1) + x
    index = position[:, :, None] - position[:, None, :] + ((height - 1) * (2 * width - 1) + width - 1)
    heads, batch, tokens = table.shape[0], index.shape[0], index.shape[1]
    bias = table.flatten(1).index_select(1, index.flatten()).view(heads, batch, tokens, tokens).transpose(0, 1)
    if num_prefix == 0:
        return bias
    as_query, as_key, both = prefix[None, :, :, None, None].unbind(2)
    top = torch.cat((both.expand(batch, -1, num_prefix, num_prefix), as_query.expand(batch, -1, num_prefix, tokens)), 3)
    return torch.cat((top, torch.cat((as_key.expand(batch, -1, tokens, num_prefix), bias), 3)), 2)


def prefers_blocks(x: Tensor, grid: tuple[int, int]) -> bool:
    """Whether `attend_in_blocks` may stand in for a dense bias, and beats it."""
    return allows_fast_paths(x) and grid[0] * grid[1] > _MAX_DENSE_TOKENS


def attend_in_blocks(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, prefix: Tensor, grid: tuple[int, int], scale: float, dropout: float
) -> Tensor:
    """Biased attention that holds no tokens x tokens tensor, forward or backward.

    Counted from the last patch, query (y, x) meets key (y', x') at entry (y + y', x + x') of the
    flipped table, so the bias of a few rows of queries is a sliding window over it.
    """
    height, width = grid
    tokens, patches = q.shape[2], height * width
    num_prefix = tokens - patches

    def attend_block(span: slice, queries: Tensor, k: Tensor, v: Tensor, flipped: Tensor, prefix: Tensor) -> Tensor:
        as_query, as_key, both = prefix[:, :, None, None, None].unbind(1)  # each (heads, 1, 1, 1)
        if span.start < num_prefix:
            on_prefix, on_patches = both, as_query.expand(-1, 1, 1, patches)
        else:
            offsets = flipped[:, (tokens - span.stop) // width : (tokens - span.start) // width + height - 1]
            # (heads, query column, table row * key column), in which one query's bias is a contiguous run
            runs = offsets.unfold(2, width, 1).transpose(1, 2).flatten(2)
            on_prefix, on_patches = as_key, runs.unfold(2, patches, width).transpose(1, 2)
        bias = torch.cat((on_prefix.expand(*on_patches.shape[:3], num_prefix), on_patches), dim=3)
        with torch.autocast(queries.device.type, enabled=False):  # as in the backward pass
            return attend(queries.flip(2), k, v, bias.flatten(1, 2)[None], scale, dropout).flip(2)

    step = -(-(_BLOCK_QUERIES if q.is_cpu else _BLOCK_QUERIES_ACCELERATOR) // width) * width
    edges = sorted({0, *range(num_prefix, tokens, step), tokens})
    spans = [slice(start, stop) for start, stop in pairwise(edges)]
    flipped, prefix = table.flip(1, 2).to(q.dtype), prefix.to(q.dtype)
    heads, heads_per_block = q.shape[1], max(1, _MAX_CPU_BLOCK_BYTES // (4 * step * tokens))
    if heads <= heads_per_block or not q.is_cpu:
        return map_blocks(attend_block, spans, dropout > 0, q, k, v, flipped, prefix)
    groups = zip(
        *(t.split(heads_per_block, dim=1) for t in (q, k, v)),
        *(t.expand(heads, *t.shape[1:]).split(heads_per_block) for t in (flipped, prefix)),
        strict=True,
    )
    return torch.cat([map_blocks(attend_block, spans, dropout > 0, *group) for group in groups], dim=1)
