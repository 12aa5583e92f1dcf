"""Turn one value per offset into a bias on the logits: whole, or a few rows of queries at a time.

`table` is (heads, 2 H - 1, 2 W - 1), indexed by (query - key) + (H - 1, W - 1). `prefix` is
(heads, 3): a prefix token as query, as key, and with another prefix token.
"""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .attention import attend
from .capture import is_capturing

_MAX_DENSE_TOKENS = 600  # up to here the whole bias is small, and one attention call is fastest
_BLOCK_QUERIES = 192  # enough for the CPU kernel's larger tiles, few enough to stay in cache
_BLOCK_QUERIES_ACCELERATOR = 1024  # fewer launches


def dense_bias(table: Tensor, prefix: Tensor, grid: tuple[int, int], num_prefix: int, keep: Tensor | None) -> Tensor:
    """The bias of every pair of tokens, (1, heads, tokens, tokens); per sample if `keep` picks the patches."""
    height, width = grid
    patches = torch.arange(height * width, device=table.device)[None] if keep is None else keep
    position = patches // width * (2 * width - 1) + patches % width
    index = position[:, :, None] - position[:, None, :] + ((height - 1) * (2 * width - 1) + width - 1)
    heads, batch, tokens = table.shape[0], index.shape[0], index.shape[1]
    bias = table.flatten(1).index_select(1, index.flatten()).view(heads, batch, tokens, tokens).transpose(0, 1)
    if num_prefix == 0:
        return bias
    as_query, as_key, both = prefix[None, :, :, None, None].unbind(2)
    top = torch.cat((both.expand(batch, -1, num_prefix, num_prefix), as_query.expand(batch, -1, num_prefix, tokens)), 3)
    return torch.cat((top, torch.cat((as_key.expand(batch, -1, tokens, num_prefix), bias), 3)), 2)


def prefers_blocks(grid: tuple[int, int]) -> bool:
    """Whether `attend_in_blocks` beats a dense bias. A captured graph cannot hold its size-dependent loop."""
    return not is_capturing() and grid[0] * grid[1] > _MAX_DENSE_TOKENS


def attend_in_blocks(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, prefix: Tensor, grid: tuple[int, int], scale: float, dropout: float
) -> Tensor:
    """Biased attention that holds no tokens x tokens tensor, forward or backward.

    Counted from the last patch, query (y, x) meets key (y', x') at entry (y + y', x + x') of the
    flipped table, so a block's bias is a sliding window over it. The backward pass recomputes each
    block instead of storing it.
    """
    height, width = grid
    num_prefix = q.shape[2] - height * width
    rows = -(-(_BLOCK_QUERIES if q.is_cpu else _BLOCK_QUERIES_ACCELERATOR) // width)
    table, prefix = table.flip(1, 2).to(q.dtype), prefix.to(q.dtype)
    as_query, as_key, both = prefix[:, :, None, None].unbind(1)  # each (heads, 1, 1)

    def attend_block(queries: Tensor, k: Tensor, v: Tensor, offsets: Tensor, as_key: Tensor) -> Tensor:
        # (heads, query column, table row * key column), in which one query's bias is a contiguous run
        runs = offsets.unfold(2, width, 1).transpose(1, 2).flatten(2)
        bias = runs.unfold(2, height * width, width).transpose(1, 2)  # (heads, rows, width, patches)
        bias = torch.cat((as_key[..., None].expand(-1, bias.shape[1], width, num_prefix), bias), dim=3)
        return attend(queries, k, v, bias.flatten(1, 2)[None], scale, dropout)

    prefix_queries, patch_queries = q.split([num_prefix, height * width], dim=2)
    outputs = []
    for block, queries in enumerate(patch_queries.flip(2).split(rows * width, dim=2)):
        offsets = table[:, block * rows : (block + 1) * rows + height - 1]
        outputs.append(checkpoint(attend_block, queries, k, v, offsets, as_key, use_reentrant=False).flip(2))
    if num_prefix:
        bias = torch.cat((both.expand(-1, 1, num_prefix), as_query.expand(-1, 1, height * width)), dim=2)
        outputs.append(attend(prefix_queries, k, v, bias[None], scale, dropout))
    return torch.cat(outputs[::-1], dim=2)
