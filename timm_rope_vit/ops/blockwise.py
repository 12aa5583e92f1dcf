"""Attention under a table of offsets, a few rows of queries at a time: no tokens x tokens tensor is ever held.

The backward pass computes each block's weights again. Both passes are custom operators, so a
compiler calls them as they are and does not unroll their loops.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from . import kernels
from .layout import Layout
from .modes import without_autocast
from .position import Position

_BLOCK_QUERIES = 192  # enough for the CPU kernel's larger tiles, few enough to stay in cache
_BLOCK_QUERIES_ACCELERATOR = 1024  # fewer launches
_MAX_CPU_BLOCK_BYTES = 8 * 2**20  # beyond this, a block holds only some of the heads


def attend_in_blocks(
    q: Tensor, k: Tensor, v: Tensor, position: Position, layout: Layout, scale: float, drop: float, kernel: str
) -> Tensor:
    assert position.table is not None
    seed = torch.randint(2**62, (), device="cpu") if drop else None  # both passes draw the same, on any device
    return _forward([q, k, v, position.table.expand(q.shape[2], -1)], seed, layout.grid, scale, drop, kernel)


class _RowBias:
    """A table, laid out so that the bias of a row of queries on all patches is one slice of `runs`."""

    def __init__(self, table: Tensor, grid: list[int], tokens: int) -> None:
        (self.height, self.width), self.tokens, self.prefix = grid, tokens, table[:, :3, None, None].clone()
        flipped = table[:, 3:].flip(1).unflatten(1, (2 * self.height - 1, -1))
        # (heads, query column, key row - query row, key column)
        self.runs = flipped.unfold(2, self.width, 1).transpose(1, 2).flip(1).contiguous()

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

    def total(self) -> Tensor:
        """The adjoint of laying a table out."""
        flipped = self.runs.new_zeros(len(self.runs), 2 * self.height - 1, 2 * self.width - 1)
        for start, run in enumerate(reversed(self.runs.unbind(1))):
            flipped[:, :, start : start + self.width] += run
        return torch.cat((self.prefix.flatten(1), flipped.flatten(1).flip(1)), dim=1)

    def _parts(self, block: Tensor, queries: slice) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of a (sequences, heads, queries, keys) block, each with the values that it holds."""
        num_prefix, (as_query, as_key, both) = self.tokens - self.height * self.width, self.prefix.unbind(1)
        on_prefix, on_patches = block[..., :num_prefix], block[..., num_prefix:]
        if queries.start < num_prefix:
            yield from ((on_prefix, both), (on_patches, as_query))
        else:
            yield on_prefix, as_key
            for row, part in enumerate(on_patches.split(self.width, 2), (queries.start - num_prefix) // self.width):
                yield part, self.runs[:, :, self.height - 1 - row : 2 * self.height - 1 - row].flatten(2)


def _blocks(q: Tensor, grid: list[int]) -> tuple[list[slice], list[slice]]:
    """Groups of heads, and spans of queries: the prefix tokens, then whole rows."""
    (_, tokens, heads, _), (height, width) = q.shape, grid
    step = -(-(_BLOCK_QUERIES if q.is_cpu else _BLOCK_QUERIES_ACCELERATOR) // width) * width
    group = max(1, _MAX_CPU_BLOCK_BYTES // (4 * step * tokens)) if q.is_cpu else heads
    edges = sorted({0, *range(tokens - height * width, tokens, step), tokens})
    return [slice(first, first + group) for first in range(0, heads, group)], list(map(slice, edges, edges[1:]))


def _dropped(weights: Tensor, drop: float, generator: torch.Generator | None) -> Tensor:
    if generator is None:
        return weights
    kept = torch.rand(weights.shape, device=weights.device, generator=generator) >= drop
    return (weights * kept).mul_(1 / (1 - drop) if drop < 1 else 0)


@torch.library.custom_op("timm_rope_vit::attend_in_blocks", mutates_args=())
def _forward(xs: list[Tensor], seed: Tensor | None, grid: list[int], scale: float, drop: float, kernel: str) -> Tensor:
    q, k, v, table = xs
    generator = None if seed is None else torch.Generator(q.device).manual_seed(int(seed))
    y, (groups, spans) = q.new_empty(q.shape), _blocks(q, grid)
    for heads in groups:
        bias, keys, values = _RowBias(table[heads].to(q.dtype), grid, q.shape[1]), k[:, :, heads], v[:, :, heads]
        for span in spans:
            if generator is None:
                y[:, span, heads] = kernels.KERNELS[kernel](q[:, span, heads], keys, values, bias.read(span), scale, 0)
            else:
                weights = kernels.logits(q[:, span, heads], keys, bias.read(span), scale).softmax(dim=-1)
                y[:, span, heads] = kernels.weighted_sum(_dropped(weights, drop, generator), values)
    return y


@torch.library.custom_op("timm_rope_vit::attend_in_blocks_backward", mutates_args=())
def _gradients(xs: list[Tensor], seed: Tensor | None, grid: list[int], scale: float, drop: float) -> list[Tensor]:
    q, k, v, table, grad = xs
    generator = None if seed is None else torch.Generator(q.device).manual_seed(int(seed))
    wide = torch.promote_types(q.dtype, torch.float32)  # many blocks add to each total, which 16 bits would lose
    dtype = wide if q.is_cpu else q.dtype  # many CPUs only emulate 16-bit products
    grad_q, grad_k, grad_v, grad_table = grads = [t.new_zeros(t.shape) for t in xs[:4]]
    groups, spans = _blocks(q, grid)
    for heads in groups:
        bias = _RowBias(table[heads].to(q.dtype), grid, q.shape[1])
        grad_bias = _RowBias(grad_table[heads].to(wide), grid, q.shape[1])
        # Each is (sequences, heads, tokens, head_dim).
        queries, keys, values, grad_y = (t[:, :, heads].transpose(1, 2).to(dtype).contiguous() for t in (q, k, v, grad))
        queries, grad_keys, grad_values = queries * scale, *torch.zeros((2, *keys.shape), dtype=wide, device=q.device)
        for span in spans:
            weights = (queries[:, :, span] @ keys.mT).add_(bias.read(span)).softmax(dim=-1)
            dropped = _dropped(weights, drop, generator)
            grad_values += dropped.mT @ grad_y[:, :, span]
            grad_logits = (grad_y[:, :, span] @ values.mT).mul_(dropped)
            grad_logits.addcmul_(weights, grad_logits.sum(dim=-1, keepdim=True), value=-1)  # through the softmax
            grad_q[:, span, heads] = (grad_logits @ keys).transpose(1, 2) * scale
            grad_keys += grad_logits.mT @ queries[:, :, span]
            grad_bias.add(span, grad_logits)
        grad_k[:, :, heads], grad_v[:, :, heads] = grad_keys.transpose(1, 2), grad_values.transpose(1, 2)
        grad_table[heads] = grad_bias.total()
    return grads


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    xs, seed, *ctx.options, _ = inputs
    ctx.save_for_backward(*xs, seed)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    *xs, seed = ctx.saved_tensors
    with torch.no_grad(), without_autocast(grad):  # `SecondOrder` gives the derivatives of these
        return _gradients([*xs, grad], seed, *ctx.options), None, None, None, None, None


_forward.register_fake(lambda xs, *_: xs[0].new_empty(xs[0].shape))
_gradients.register_fake(lambda xs, *_: [t.new_empty(t.shape) for t in xs[:4]])
_forward.register_autograd(_backward, setup_context=_save)
