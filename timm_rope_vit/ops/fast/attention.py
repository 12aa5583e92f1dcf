"""The twin of `ops.attention.attention`, which runs the kernels that `choose_plan` names."""

from functools import partial

import torch
from torch import Tensor

from ...layout.layout import Layout
from ..attention import heads_as_patches, rotate_pairs, tiles_as_heads
from ..bias import Position, dense_bias, prefix_bias, sequence_bias
from .chunks import attend_in_chunks
from .kernels import KERNELS
from .plan import CUDA_GRID_LIMIT, KernelPlan, choose_plan, observe
from .rotation import rotate
from .second_order import SecondOrder


@torch.jit.unused
def fast_attention(qkv: Tensor, position: Position, layout: Layout, scale: float, dropout: float) -> Tensor:
    plan = choose_plan(observe(qkv, position, layout, dropout))
    q, k, v = _rotated(qkv, position.angles, plan)
    y = _attend(q, k, v, position, layout, scale, dropout, plan)
    if not plan.adds_second_order:
        return y
    formula = None if dropout else partial(_differentiable, layout, scale)
    return SecondOrder.apply(y, formula, q, k, v, position.table, position.row_column_terms, position.pairs)


def _rotated(qkv: Tensor, angles: Tensor | None, plan: KernelPlan) -> tuple[Tensor, Tensor, Tensor]:
    if angles is not None and plan.rotation != "formula":
        return rotate(qkv, angles, plan.rotation)
    q, k, v = rotate_pairs(qkv, angles)
    if angles is not None and v.requires_grad:
        v = v.clone()  # a view would keep the unrotated q and k
    return q, k, v


def _attend(
    q: Tensor, k: Tensor, v: Tensor, position: Position, layout: Layout, scale: float, dropout: float, plan: KernelPlan
) -> Tensor:
    if plan.chunk_budget > 0:
        patches = attend_in_chunks(q, k, v, position, layout, scale, dropout, plan)
    elif layout.tiles is not None:
        y = _call(*tiles_as_heads(q, k, v, dense_bias(position, layout, q.dtype), layout), scale, dropout, plan)
        patches = heads_as_patches(y, layout, q.shape[2])
    else:
        return _call(q, k, v, sequence_bias(position, layout, q.dtype), scale, dropout, plan)

    if layout.num_prefix == 0:
        return patches
    bias = prefix_bias(position, layout, q.dtype)
    if plan.chunk_budget > 0 and bias is not None and bias.requires_grad:  # chunks need no kernel that can train it
        plan = KernelPlan(plan.rotation, "float32")
    prefix = _call(q[:, : layout.num_prefix], k, v, bias, scale, dropout, plan)
    return torch.cat((prefix, patches), dim=1)


def _call(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, dropout: float, plan: KernelPlan
) -> Tensor:
    kernel = KERNELS[plan.kernel]
    if not plan.splits_batch:
        return kernel(q, k, v, bias, scale, dropout)
    qs, ks, vs = (x.split(CUDA_GRID_LIMIT) for x in (q, k, v))
    biases = [bias] * len(qs) if bias is None or len(bias) == 1 else bias.split(CUDA_GRID_LIMIT)
    return torch.cat([kernel(*batch, scale, dropout) for batch in zip(qs, ks, vs, biases, strict=True)])


def _differentiable(layout: Layout, scale: float, q: Tensor, k: Tensor, v: Tensor, *bias: Tensor | None) -> Tensor:
    """`_attend` in operations that have derivatives of every order."""
    return _attend(q, k, v, Position(None, *bias), layout, scale, 0.0, KernelPlan("formula", "float32"))
