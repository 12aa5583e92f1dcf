"""Attention with position: the formula, and the same function by the path that `paths.choose` picks.

q, k, v and the result are (sequences, tokens, heads, head_dim).
"""

from functools import partial

import torch
from torch import Tensor

from . import kernels
from .blockwise import attend_in_blocks
from .layout import Layout
from .paths import CUDA_GRID_LIMIT, Path, choose, observe
from .position import Position, dense_bias
from .rotation import rotate, rotate_pairs


def attention_logits(q: Tensor, k: Tensor, position: Position, layout: Layout, scale: float) -> Tensor:
    """The formula, up to the softmax: (sequences, heads, queries, keys)."""
    q, k = rotate_pairs(q, k, position.angles)
    return kernels.logits(q, k, dense_bias(position, layout, q.dtype), scale)


def attend(q: Tensor, k: Tensor, v: Tensor, position: Position, layout: Layout, scale: float, drop: float) -> Tensor:
    """The values, weighted by the softmax of `attention_logits` after dropout at the rate `drop`."""
    if torch.jit.is_scripting():
        q, k = rotate_pairs(q, k, position.angles)
        return kernels.sdpa(q, k, v, dense_bias(position, layout, q.dtype), scale, drop)

    path = choose(observe((q, k, v, position.angles), position[1:], _is_grid_bias(position, layout), drop))
    if position.angles is not None:
        is_reference = path.rotation == "reference"
        q, k = rotate_pairs(q, k, position.angles) if is_reference else rotate(q, k, position.angles, path.rotation)
        v = v.clone() if v.requires_grad else v  # a view would keep the unrotated q and k for the backward pass

    if path.in_blocks:
        y = attend_in_blocks(q, k, v, position, layout, scale, drop, path.kernel)
    else:
        y = _run_kernel(path, q, k, v, dense_bias(position, layout, q.dtype), scale, drop)
    if path.adds_second_order:
        y = kernels.SecondOrder.apply(y, None if drop else partial(_formula, layout, scale), q, k, v, *position[1:])
    return y


def _is_grid_bias(position: Position, layout: Layout) -> bool:
    has_term = position.table is not None or position.lines is not None or len(layout.reach) > 0
    return has_term and position.pairs is None and layout.is_whole


def _run_kernel(path: Path, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, drop: float) -> Tensor:
    kernel = kernels.KERNELS[path.kernel]
    if not path.splits_batch:
        return kernel(q, k, v, bias, scale, drop)
    parts = [slice(start, start + CUDA_GRID_LIMIT) for start in range(0, len(q), CUDA_GRID_LIMIT)]
    biases = [bias if bias is None or len(bias) == 1 else bias[part] for part in parts]
    return torch.cat([kernel(q[p], k[p], v[p], b, scale, drop) for p, b in zip(parts, biases, strict=True)])


def _formula(layout: Layout, scale: float, q: Tensor, k: Tensor, v: Tensor, *terms: Tensor | None) -> Tensor:
    return kernels.float32(q, k, v, dense_bias(Position(None, *terms), layout, q.dtype), scale, 0.0)
