"""Attention on a whole grid, one block of queries at a time: no tokens x tokens tensor is ever held.

A block is a few rows with all keys, or a tile with its window. The backward pass computes each block's
weights again. Both passes are custom operators, so a compiler calls them and does not unroll their loops.
"""

import math
from typing import Any

import torch
from torch import Tensor

from . import kernels
from .block_bias import Block, LineBias, TableBias
from .crops import image_crops
from .layout import Layout
from .modes import without_autocast
from .position import Position
from .reach import tiles

_BLOCK_QUERIES = 192  # enough for the CPU kernel's larger tiles, few enough to stay in cache
_BLOCK_QUERIES_ACCELERATOR = 1024  # fewer launches
_MAX_CPU_BLOCK_BYTES = 8 * 2**20  # beyond this, a block holds only some of the heads


def attend_in_blocks(
    q: Tensor, k: Tensor, v: Tensor, position: Position, layout: Layout, scale: float, drop: float, kernel: str
) -> Tensor:
    terms = [] if position.table is None else [position.table.expand(-1, q.shape[2], -1)]
    terms += [] if position.lines is None else [position.lines]
    seed = torch.randint(2**62, (), device="cpu") if drop else None  # both passes draw the same, on any device
    return _forward([q, k, v, *terms], seed, layout.extents, layout.grid, layout.reach, scale, drop, kernel)


def _blocks(q: Tensor, grid: list[int], reach: list[int], holds_logits: bool) -> tuple[list[slice], list[Block]]:
    """Groups of heads, and the blocks that each goes through."""
    _, tokens, heads, _ = q.shape
    num_prefix = tokens - math.prod(grid)
    blocks = [Block(slice(0, num_prefix))] if num_prefix else []
    if reach:
        prefix, patches = torch.arange(tokens, device=q.device).split((num_prefix, tokens - num_prefix))
        for spans in tiles(grid, reach):
            queries, keys = (patches.view(grid)[box].flatten() for box in zip(*spans, strict=True))
            blocks.append(Block(queries, torch.cat((prefix, keys))))
        logits = math.prod(reach) ** 2 // 2 ** len(reach)
    else:
        step = -(-(_BLOCK_QUERIES if q.is_cpu else _BLOCK_QUERIES_ACCELERATOR) // grid[-1]) * grid[-1]
        blocks += [Block(slice(start, min(start + step, tokens))) for start in range(num_prefix, tokens, step)]
        logits = step * tokens
    group = max(1, _MAX_CPU_BLOCK_BYTES // (4 * logits + 1)) if q.is_cpu and holds_logits else heads
    return [slice(first, first + group) for first in range(0, heads, group)], blocks


def _bias(terms: list[Tensor], heads: slice, q: Tensor, grid: list[int], dtype: torch.dtype) -> Any:
    if not terms:
        return None
    kind = TableBias if terms[0].ndim == 3 else LineBias
    return kind(terms[0][:, heads].to(dtype), grid, q.shape[1] - math.prod(grid))


def _take(x: Tensor, dim: int, tokens: slice | Tensor) -> Tensor:
    x = x.transpose(0, dim)  # along another axis, the CPU's gather first copies all of a strided tensor
    return (x.index_select(0, tokens) if isinstance(tokens, Tensor) else x[tokens]).transpose(0, dim)


def _dropped(weights: Tensor, drop: float, generator: torch.Generator | None) -> Tensor:
    if generator is None:
        return weights
    kept = torch.rand(weights.shape, device=weights.device, generator=generator) >= drop
    return (weights * kept).mul_(1 / (1 - drop) if drop < 1 else 0)


def _output(
    inputs: list[Tensor], grid: list[int], reach: list[int], scale: float, drop: float, generator: Any, kernel: str
) -> Tensor:
    q, k, v, *terms = inputs
    y = q.new_empty(q.shape)
    groups, blocks = _blocks(q, grid, reach, holds_logits=bool(terms or drop))
    for heads in groups:
        bias = _bias(terms, heads, q, grid, q.dtype)
        all_q, all_k, all_v = (t[:, :, heads] for t in (q, k, v))
        for block in blocks:
            queries, added = _take(all_q, 1, block.queries), bias and bias.read(block)
            keys, values = _take(all_k, 1, block.keys), _take(all_v, 1, block.keys)
            if generator is None:
                y[:, block.queries, heads] = kernels.KERNELS[kernel](queries, keys, values, added, scale, 0.0)
            else:
                weights = _dropped(kernels.logits(queries, keys, added, scale).softmax(dim=-1), drop, generator)
                y[:, block.queries, heads] = kernels.weighted_sum(weights, values)
    return y


def _input_gradients(
    grad: Tensor, inputs: list[Tensor], grid: list[int], reach: list[int], scale: float, drop: float, generator: Any
) -> list[Tensor]:
    q, k, v, *terms = inputs
    wide = torch.promote_types(q.dtype, torch.float32)  # many blocks add to each total, which 16 bits would lose
    dtype = wide if q.is_cpu else q.dtype  # many CPUs only emulate 16-bit products
    grads = [t.new_zeros(t.shape) for t in inputs]
    groups, blocks = _blocks(q, grid, reach, holds_logits=True)
    for heads in groups:
        bias, grad_bias = _bias(terms, heads, q, grid, q.dtype), _bias(grads[3:], heads, q, grid, wide)
        # Each is (sequences, heads, tokens, head_dim).
        all_q, all_k, all_v, all_grad = (t[:, :, heads].transpose(1, 2).to(dtype).contiguous() for t in (q, k, v, grad))
        grad_q, grad_k, grad_v = totals = torch.zeros((3, *all_q.shape), dtype=wide, device=q.device)
        for block in blocks:
            queries, grad_y = _take(all_q, 2, block.queries) * scale, _take(all_grad, 2, block.queries)
            keys, values = _take(all_k, 2, block.keys), _take(all_v, 2, block.keys)
            logits = queries @ keys.mT
            weights = (logits if bias is None else logits.add_(bias.read(block))).softmax(dim=-1)
            dropped = _dropped(weights, drop, generator)
            grad_logits = torch.matmul(grad_y, values.mT, out=logits).mul_(dropped)
            grad_logits.addcmul_(weights, grad_logits.sum(dim=-1, keepdim=True), value=-1)  # through the softmax
            grad_q[:, :, block.queries] += (grad_logits @ keys) * scale
            grad_k[:, :, block.keys] += grad_logits.mT @ queries
            grad_v[:, :, block.keys] += dropped.mT @ grad_y
            if grad_bias is not None:
                grad_bias.add(block, grad_logits)
        for target, total in zip(grads, totals, strict=False):
            target[:, :, heads] = total.transpose(1, 2)
        if grad_bias is not None:
            grads[3][:, heads] = grad_bias.total()
    return grads


@torch.library.custom_op("timm_rope_vit::attend_in_blocks", mutates_args=())
def _forward(
    inputs: list[Tensor],
    seed: Tensor | None,
    extents: Tensor | None,
    grid: list[int],
    reach: list[int],
    scale: float,
    drop: float,
    kernel: str,
) -> Tensor:
    options = reach, scale, drop, _generator(seed, inputs[0].device), kernel
    if extents is None:
        return _output(inputs, grid, *options)
    y = inputs[0].new_zeros(inputs[0].shape)
    for own, indices in image_crops(inputs, grid, extents):
        y[indices[0]] = _output([t[index] for t, index in zip(inputs, indices, strict=True)], own, *options)
    return y


@torch.library.custom_op("timm_rope_vit::attend_in_blocks_backward", mutates_args=())
def _gradients(
    grad: Tensor,
    inputs: list[Tensor],
    seed: Tensor | None,
    extents: Tensor | None,
    grid: list[int],
    reach: list[int],
    scale: float,
    drop: float,
) -> list[Tensor]:
    options = reach, scale, drop, _generator(seed, grad.device)
    if extents is None:
        return _input_gradients(grad, inputs, grid, *options)
    grads = [t.new_zeros(t.shape) for t in inputs]
    for own, indices in image_crops(inputs, grid, extents):
        crops = [t[index] for t, index in zip(inputs, indices, strict=True)]
        for i, part in enumerate(_input_gradients(grad[indices[0]], crops, own, *options)):
            grads[i][indices[i]] = part
    return grads


def _generator(seed: Tensor | None, device: torch.device) -> torch.Generator | None:
    return None if seed is None else torch.Generator(device).manual_seed(int(seed))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    tensors, seed, extents, *ctx.options, _ = inputs
    ctx.save_for_backward(*tensors, seed, extents)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    *tensors, seed, extents = ctx.saved_tensors
    with torch.no_grad(), without_autocast(grad):  # `SecondOrder` gives the derivatives of these
        grads = _gradients(grad, tensors, seed, extents, *ctx.options)
    return grads, None, None, None, None if ctx.options[1] else [], None, None, None


_forward.register_fake(lambda inputs, *_: inputs[0].new_empty(inputs[0].shape))
_gradients.register_fake(lambda grad, inputs, *_: [t.new_empty(t.shape) for t in inputs])
_forward.register_autograd(_backward, setup_context=_save)
