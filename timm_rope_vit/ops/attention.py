"""Attention with position: the formula, and the same function by the path that `paths.choose` picks.

`qkv` is (sequences, tokens, 3, heads, head_dim), and the result is (sequences, tokens, heads, head_dim).
"""

from functools import partial

import torch
from torch import Tensor

from . import kernels
from .blockwise import attend_in_blocks
from .layout import Layout
from .paths import CUDA_GRID_LIMIT, Path, choose, observe
from .position import Position, dense_bias, for_each_image
from .rotation import rotate, rotate_pairs


def attention_logits(qkv: Tensor, position: Position, layout: Layout, scale: float) -> Tensor:
    """The formula, up to the softmax: (sequences, heads, queries, keys)."""
    q, k, _ = rotate_pairs(qkv, position.angles)
    return kernels.logits(q, k, _bias(q, position, layout), scale)


def attend(qkv: Tensor, position: Position, layout: Layout, scale: float, drop: float) -> Tensor:
    """The values, weighted by the softmax of `attention_logits` after dropout at the rate `drop`."""
    angles = position.angles
    if torch.jit.is_scripting():
        q, k, v = rotate_pairs(qkv, angles)
        return kernels.sdpa(q, k, v, _bias(q, position, layout), scale, drop)

    windows = 0 if layout.windows is None or layout.mask is None else layout.mask.shape[0]
    path = choose(observe(qkv, angles, position[1:], _is_grid_bias(position, layout), windows, drop))
    if angles is None or path.rotation == "reference":
        q, k, v = rotate_pairs(qkv, angles)
        v = v.clone() if angles is not None and v.requires_grad else v  # a view would keep the unrotated q and k
    else:
        q, k, v = rotate(qkv, angles, path.rotation)

    if path.in_blocks:
        y = attend_in_blocks(q, k, v, position, layout, scale, drop, path.kernel)
    else:
        y = _run_kernel(path, q, k, v, position, layout, scale, drop)
    if path.adds_second_order:
        y = kernels.SecondOrder.apply(y, None if drop else partial(_formula, layout, scale), q, k, v, *position[1:])
    return y


def _is_grid_bias(position: Position, layout: Layout) -> bool:
    has_term = position.table is not None or position.lines is not None or len(layout.reach) > 0
    return has_term and position.pairs is None and layout.is_whole


def _bias(q: Tensor, position: Position, layout: Layout) -> Tensor | None:
    return for_each_image(dense_bias(position, layout, q.dtype), layout)


def _run_kernel(
    path: Path, q: Tensor, k: Tensor, v: Tensor, position: Position, layout: Layout, scale: float, drop: float
) -> Tensor:
    kernel = kernels.KERNELS[path.kernel]
    bias = dense_bias(position, layout, q.dtype) if path.per_image else _bias(q, position, layout)
    if not path.per_image and not path.splits_batch:
        return kernel(q, k, v, bias, scale, drop)
    size = len(bias) if path.per_image and bias is not None else CUDA_GRID_LIMIT
    qs, ks, vs = (t.split(size) for t in (q, k, v))
    biases = [bias] * len(qs) if bias is None or len(bias) in (1, size) else bias.split(size)
    return torch.cat([kernel(*part, scale, drop) for part in zip(qs, ks, vs, biases, strict=True)])


def _formula(layout: Layout, scale: float, q: Tensor, k: Tensor, v: Tensor, *terms: Tensor | None) -> Tensor:
    return kernels.float32(q, k, v, _bias(q, Position(None, *terms), layout), scale, 0.0)
