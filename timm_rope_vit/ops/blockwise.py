"""Attention under a table of offsets, a few rows of queries at a time: no tokens x tokens tensor is ever held.

The backward pass computes each block's weights again. Both passes are custom operators, so a
compiler calls them as they are and does not unroll their loops. Shapes are those of `attention.py`.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from . import kernels
from .modes import without_autocast

_BLOCK_QUERIES = 192  # enough for the CPU kernel's larger tiles, few enough to stay in cache
_BLOCK_QUERIES_ACCELERATOR = 1024  # fewer launches
_MAX_CPU_BLOCK_BYTES = 8 * 2**20  # beyond this, a block holds only some of the heads


def attend_in_blocks(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, prefix: Tensor, scale: float, dropout: float, kernel: str
) -> Tensor:
    # Dropout follows a seed, so that the backward pass can draw it again on any device.
    seed = torch.randint(2**62, (), device="cpu") if dropout else None
    heads = q.shape[2]
    return _forward(q, k, v, table.expand(heads, -1, -1), prefix.expand(heads, -1), seed, scale, dropout, kernel)


class _RowBias:
    """A table, laid out so that the bias of a row of queries on all patches is one slice of `runs`."""

    def __init__(self, table: Tensor, prefix: Tensor, tokens: int) -> None:
        self.height, self.width = (table.shape[1] + 1) // 2, (table.shape[2] + 1) // 2
        self.tokens, self.num_prefix = tokens, tokens - self.height * self.width
        # (heads, query column, key row - query row, key column)
        self.runs = table.flip(1, 2).unfold(2, self.width, 1).transpose(1, 2).flip(1).contiguous()
        self.prefix = prefix

    def read(self, queries: slice) -> Tensor:
        """The bias of a block of queries, (1, heads, queries, keys)."""
        bias = self.runs.new_empty(1, len(self.runs), queries.stop - queries.start, self.tokens)
        for part, values in self._parts(bias, queries):
            part.copy_(values)
        return bias

    def add(self, queries: slice, grad: Tensor) -> None:
        """The adjoint of `read`."""
        for part, values in self._parts(grad, queries):
            values += (part[0] if len(part) == 1 else part).sum_to_size(values.shape)

    def table(self) -> Tensor:
        """The adjoint of laying a table out."""
        flipped = self.runs.new_zeros(len(self.runs), 2 * self.height - 1, 2 * self.width - 1)
        for start, run in enumerate(reversed(self.runs.unbind(1))):
            flipped[:, :, start : start + self.width] += run
        return flipped.flip(1, 2)

    def _parts(self, block: Tensor, queries: slice) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of a (sequences, heads, queries, keys) block, each with the values that it holds."""
        on_prefix, on_patches = block[..., : self.num_prefix], block[..., self.num_prefix :]
        as_query, as_key, both = self.prefix[:, :, None, None].unbind(1)
        if queries.start < self.num_prefix:
            yield from ((on_prefix, both), (on_patches, as_query))
            return
        yield on_prefix, as_key
        for row, part in enumerate(
            on_patches.split(self.width, dim=2), (queries.start - self.num_prefix) // self.width
        ):
            yield part, self.runs[:, :, self.height - 1 - row : 2 * self.height - 1 - row].flatten(2)


def _blocks(q: Tensor, table: Tensor) -> tuple[list[slice], list[slice]]:
    """Groups of heads, and spans of queries: the prefix tokens, then whole rows."""
    _, tokens, heads, _ = q.shape
    height, width = (table.shape[1] + 1) // 2, (table.shape[2] + 1) // 2
    step = -(-(_BLOCK_QUERIES if q.is_cpu else _BLOCK_QUERIES_ACCELERATOR) // width) * width
    group = max(1, _MAX_CPU_BLOCK_BYTES // (4 * step * tokens)) if q.is_cpu else heads
    edges = sorted({0, *range(tokens - height * width, tokens, step), tokens})
    return [slice(first, first + group) for first in range(0, heads, group)], list(map(slice, edges, edges[1:]))


def _generator(q: Tensor, seed: Tensor | None) -> torch.Generator | None:
    return None if seed is None else torch.Generator(q.device).manual_seed(int(seed))


def _dropout_factors(weights: Tensor, dropout: float, generator: torch.Generator) -> Tensor:
    kept = torch.rand(weights.shape, device=weights.device, generator=generator) >= dropout
    return kept.to(weights.dtype).mul_(1 / (1 - dropout) if dropout < 1 else 0)


@torch.library.custom_op("timm_rope_vit::attend_in_blocks", mutates_args=())
def _forward(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, prefix: Tensor,
    seed: Tensor | None, scale: float, dropout: float, kernel: str,
) -> Tensor:  # fmt: skip
    y, generator = q.new_empty(q.shape), _generator(q, seed)
    groups, spans = _blocks(q, table)
    for heads in groups:
        bias = _RowBias(table[heads].to(q.dtype), prefix[heads].to(q.dtype), q.shape[1])
        keys, values = k[:, :, heads], v[:, :, heads]
        for span in spans:
            if generator is None:
                y[:, span, heads] = kernels.KERNELS[kernel](
                    q[:, span, heads], keys, values, bias.read(span), scale, 0.0
                )
            else:
                weights = kernels.logits(q[:, span, heads], keys, bias.read(span), scale).softmax(dim=-1)
                y[:, span, heads] = kernels.weighted_sum(
                    weights * _dropout_factors(weights, dropout, generator), values
                )
    return y


@torch.library.custom_op("timm_rope_vit::attend_in_blocks_backward", mutates_args=())
def _gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, table: Tensor, prefix: Tensor,
    seed: Tensor | None, scale: float, dropout: float,
) -> list[Tensor]:  # fmt: skip
    # Many blocks add to each total, which 16 bits would round away. Many CPUs only emulate 16-bit products.
    wide = torch.promote_types(q.dtype, torch.float32)
    dtype, generator = wide if q.is_cpu else q.dtype, _generator(q, seed)
    grad_q, grad_k, grad_v, grad_table, grad_prefix = grads = [t.new_zeros(t.shape) for t in (q, k, v, table, prefix)]
    groups, spans = _blocks(q, table)
    for heads in groups:
        bias = _RowBias(table[heads].to(q.dtype), prefix[heads].to(q.dtype), q.shape[1])
        grad_bias = _RowBias(grad_table[heads].to(wide), grad_prefix[heads].to(wide, copy=True), q.shape[1])
        # Each is (sequences, heads, tokens, head_dim).
        queries, keys, values, grad_y = (t[:, :, heads].transpose(1, 2).to(dtype).contiguous() for t in (q, k, v, grad))
        queries, grad_keys, grad_values = queries * scale, *torch.zeros((2, *keys.shape), dtype=wide, device=q.device)
        for span in spans:
            weights = (queries[:, :, span] @ keys.mT).add_(bias.read(span)).softmax(dim=-1)
            dropped = weights if generator is None else weights * _dropout_factors(weights, dropout, generator)
            grad_values += dropped.mT @ grad_y[:, :, span]
            grad_logits = (grad_y[:, :, span] @ values.mT).mul_(dropped)
            grad_logits.addcmul_(weights, grad_logits.sum(dim=-1, keepdim=True), value=-1)  # through the softmax
            grad_q[:, span, heads] = (grad_logits @ keys).transpose(1, 2) * scale
            grad_keys += grad_logits.mT @ queries[:, :, span]
            grad_bias.add(span, grad_logits)
        grad_k[:, :, heads], grad_v[:, :, heads] = grad_keys.transpose(1, 2), grad_values.transpose(1, 2)
        grad_table[heads], grad_prefix[heads] = grad_bias.table(), grad_bias.prefix
    return grads


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.scale, ctx.dropout, _ = inputs
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)  # `SecondOrder` may send none


def _backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 9
    with without_autocast(grad):
        return *_gradients(grad, *ctx.saved_tensors, ctx.scale, ctx.dropout), None, None, None, None


_forward.register_fake(lambda q, *_: q.new_empty(q.shape))
_gradients.register_fake(lambda grad, *inputs: [t.new_empty(t.shape) for t in inputs[:5]])
_forward.register_autograd(_backward, setup_context=_save)
