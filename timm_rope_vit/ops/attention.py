"""Softmax attention, with one meaning on three back ends.

q, k and v are (batch, heads, tokens, head_dim). `bias` is added to the scaled logits; it is 4-D,
broadcasts to (batch, heads, queries, keys) and leaves every query at least one finite entry.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .backend import selected
from .eager import is_capturing, is_transforming

# Several CUDA kernels put the batch and the heads on grid axes of this length.
_CUDA_GRID_LIMIT = 65_535
_MAX_WINDOW_KEYS = 64


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, dropout: float) -> Tensor:
    """Attention on the selected back end; TorchScript always gets SDPA."""
    if bias is not None:
        bias = bias.to(q.dtype)  # SDPA misreads a float32 mask beside float64 inputs
    if not torch.jit.is_scripting():
        return _dispatch(q, k, v, bias, scale, dropout)
    else:
        return _sdpa(q, k, v, bias, scale, dropout)


def attention_weights(q: Tensor, k: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """The weights of every query on every key, (batch, heads, queries, keys)."""
    logits = (q * scale) @ k.transpose(-2, -1)
    return (logits if bias is None else logits + bias).softmax(dim=-1)


def _dispatch(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, dropout: float) -> Tensor:
    kernel = {"auto": _sdpa, "sdpa": _sdpa, "xformers": _xformers, "math": _math}[selected.attention]
    if is_capturing():
        return kernel(q, k, v, bias, scale, dropout)
    if q.numel() == 0 or is_transforming():
        return _math(q, k, v, bias, scale, dropout)
    trains_bias = bias is not None and bias.requires_grad
    if selected.attention == "auto" and q.is_cpu:
        # The fused CPU kernel has no bias gradient, and a slow 16-bit backward pass on windows.
        if trains_bias or (q.requires_grad and q.element_size() < 4 and k.shape[2] <= _MAX_WINDOW_KEYS):
            return _widened_math(q, k, v, bias, scale, dropout)
    elif trains_bias and not q.requires_grad:
        q = q.detach().requires_grad_()  # CUDA's kernel keeps no backward state for the bias alone
    for dim in (0, 1):
        if q.shape[dim] > _CUDA_GRID_LIMIT:
            qs, ks, vs = (t.split(_CUDA_GRID_LIMIT, dim) for t in (q, k, v))
            biases = [bias] * len(qs) if bias is None or bias.shape[dim] == 1 else bias.split(_CUDA_GRID_LIMIT, dim)
            return torch.cat([_dispatch(*part, scale, dropout) for part in zip(qs, ks, vs, biases, strict=True)], dim)
    return kernel(q, k, v, bias, scale, dropout)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, dropout: float) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, attn_mask=bias, dropout_p=dropout, scale=scale)


def _math(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, dropout: float) -> Tensor:
    return F.dropout(attention_weights(q, k, bias, scale), dropout, training=dropout > 0).to(v.dtype) @ v


def _widened_math(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, dropout: float) -> Tensor:
    """In at least float32, as SDPA's own fallback is: many CPUs only emulate 16-bit products."""
    wide = torch.promote_types(q.dtype, torch.float32)
    with torch.autocast("cpu", enabled=False):
        return _math(q.to(wide), k.to(wide), v.to(wide), bias, scale, dropout).to(q.dtype)


def _xformers(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, dropout: float) -> Tensor:
    from xformers.ops import memory_efficient_attention

    if bias is not None:
        # The kernel wants the full shape, in rows that start at multiples of 8 elements.
        queries, keys = q.shape[2], k.shape[2]
        bias = F.pad(bias.expand(-1, -1, queries, keys), (0, -keys % 8)).contiguous()
        bias = bias[..., :keys].expand(*q.shape[:2], queries, keys)
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    try:
        return memory_efficient_attention(q, k, v, attn_bias=bias, p=dropout, scale=scale).transpose(1, 2)
    except NotImplementedError as error:
        raise RuntimeError(
            f"xformers has no kernel for this {q.dtype} input on {q.device}; it needs a supported CUDA GPU. "
            'Call set_attention_backend("auto") instead.'
        ) from error
