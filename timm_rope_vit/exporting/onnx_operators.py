"""The operators that we translate into ONNX ourselves."""

from collections.abc import Callable
from typing import Any

import onnxscript
import torch

op: Any = onnxscript.opset18


def translations(num_heads: int) -> dict[Any, Callable[..., Any]]:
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
        """ONNX holds all logits twice, so overlapping windows, which show as many more heads, go through in parts."""
        scale = q.shape[3] ** -0.5 if scale is None else scale
        if isinstance(q.shape[1], int) or num_heads == 1:
            return _formula(q, k, v, attn_mask, scale)
        inputs = (q, k, v, attn_mask)
        parts = ([None] * num_heads if x is None else op.Split(x, axis=1, num_outputs=num_heads) for x in inputs)
        return op.Concat(*(_formula(q, k, v, mask, scale) for q, k, v, mask in zip(*parts, strict=True)), axis=1)

    aten = torch.ops.aten  # onnxruntime's tools infer the shape of no other reduction than a sum or a mean
    reductions: dict[Any, Any] = {aten.any.dim: _any, aten.all.dim: _all, aten.logsumexp.default: _log_sum_exp}
    return {aten.scaled_dot_product_attention.default: attention, **reductions}


def _formula(q: Any, k: Any, v: Any, mask: Any, scale: float) -> Any:
    logits = op.MatMul(op.Mul(q, op.Constant(value_float=scale)), op.Transpose(k, perm=[0, 1, 3, 2]))
    return op.MatMul(op.Softmax(logits if mask is None else op.Add(logits, mask), axis=-1), v)


def _any(x: Any, dim: int, keepdim: bool = False) -> Any:
    count = op.ReduceSum(op.Cast(x, to=onnxscript.INT64.dtype), op.Constant(value_ints=[dim]), keepdims=keepdim)
    return op.Greater(count, op.Constant(value_int=0))


def _all(x: Any, dim: int, keepdim: bool = False) -> Any:
    return op.Not(_any(op.Not(x), dim, keepdim))


def _log_sum_exp(x: Any, dim: list[int], keepdim: bool = False) -> Any:
    """Of finite values along one axis. The difference from their log-softmax is the same for each."""
    return op.ReduceMean(op.Sub(x, op.LogSoftmax(x, axis=dim[0])), op.Constant(value_ints=dim), keepdims=keepdim)
