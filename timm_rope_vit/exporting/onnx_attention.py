"""Attention in ordinary ONNX operators. They hold all logits twice, so many windows go through them in parts."""

from itertools import pairwise
from typing import Any

import onnxscript

op: Any = onnxscript.opset18
_PARTS = 8


def attention(
    q: Any,
    k: Any,
    v: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """SDPA as our models call it in eval mode. Overlapping windows show as a number of heads that is not fixed."""
    scale = q.shape[3] ** -0.5 if scale is None else scale
    if isinstance(q.shape[1], int):
        return _formula(q, k, v, attn_mask, scale)
    masks = [None] * _PARTS if attn_mask is None else _split(attn_mask)
    inputs = zip(_split(q), _split(k), _split(v), masks, strict=True)
    return op.Concat(*(_formula(*part, scale) for part in inputs), axis=1)


def _split(x: Any) -> list[Any]:
    heads, parts = op.Shape(x, start=1, end=2), op.Constant(value_ints=[_PARTS])
    edges = [op.Div(op.Mul(heads, op.Constant(value_ints=[part])), parts) for part in range(_PARTS + 1)]
    return [op.Slice(x, start, end, op.Constant(value_ints=[1])) for start, end in pairwise(edges)]


def _formula(q: Any, k: Any, v: Any, mask: Any, scale: float) -> Any:
    logits = op.MatMul(op.Mul(q, op.Constant(value_float=scale)), op.Transpose(k, perm=[0, 1, 3, 2]))
    return op.MatMul(op.Softmax(logits if mask is None else op.Add(logits, mask), axis=-1), v)
