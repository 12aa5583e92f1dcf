"""Kernels for softmax(scale q k^T + bias) v, with one meaning.

q, k, v and the result are (sequences, tokens, heads, head_dim). `bias` is 4-D, broadcasts to
(sequences, heads, queries, keys) and leaves every query at least one finite entry.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .modes import without_autocast


def logits(q: Tensor, k: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """(sequences, heads, queries, keys)."""
    products = (q * scale).transpose(1, 2) @ k.permute(0, 2, 3, 1)
    return products if bias is None else products + bias


def weighted_sum(weights: Tensor, v: Tensor) -> Tensor:
    return (weights.to(v.dtype) @ v.transpose(1, 2)).transpose(1, 2)


def reference(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, dropout: float) -> Tensor:
    return weighted_sum(F.dropout(logits(q, k, bias, scale).softmax(dim=-1), dropout, training=dropout > 0), v)


def float32(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, dropout: float) -> Tensor:
    """The reference in at least float32, as SDPA's own fallback is: many CPUs only emulate 16-bit products."""
    wide = torch.promote_types(q.dtype, torch.float32)
    with without_autocast(q):
        return reference(q.to(wide), k.to(wide), v.to(wide), bias, scale, dropout).to(q.dtype)


def sdpa(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, dropout: float) -> Tensor:
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return F.scaled_dot_product_attention(q, k, v, attn_mask=bias, dropout_p=dropout, scale=scale).transpose(1, 2)


def copied_sdpa(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, dropout: float) -> Tensor:
    """SDPA, with strides that do not depend on which of its kernels ran."""
    return sdpa(q, k, v, bias, scale, dropout).clone(memory_format=torch.contiguous_format)


def sdpa_without_cudnn(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, dropout: float) -> Tensor:
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return sdpa(q, k, v, bias, scale, dropout)


def xformers(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, dropout: float) -> Tensor:
    from xformers.ops import memory_efficient_attention

    if bias is not None:
        # The kernel wants the full shape, in rows that start at multiples of 8 elements.
        sequences, queries, heads, keys = *q.shape[:3], k.shape[1]
        bias = F.pad(bias.expand(-1, -1, queries, keys), (0, -keys % 8)).contiguous()
        bias = bias[..., :keys].expand(sequences, heads, queries, keys)
    try:
        return memory_efficient_attention(q, k, v, attn_bias=bias, p=dropout, scale=scale)
    except NotImplementedError as error:
        cause = f"xformers has no kernel for this {q.dtype} input on {q.device}; it needs a supported CUDA GPU"
        raise RuntimeError(f'{cause}. Call set_attention_backend("auto") instead.') from error


KERNELS = {kernel.__name__: kernel for kernel in (reference, float32, sdpa, copied_sdpa, sdpa_without_cudnn, xformers)}


def run(kernel: str, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, dropout: float) -> Tensor:
    if torch.jit.is_scripting():
        return sdpa(q, k, v, bias, scale, dropout)
    return KERNELS[kernel](q, k, v, bias, scale, dropout)


def as_heads(x: Tensor) -> Tensor:
    """(sequences, groups, heads, tokens, head_dim) as a kernel takes it. As heads, all images' groups share a bias."""
    return x.flatten(1, 2).transpose(1, 2)


def as_groups(y: Tensor, like: Tensor) -> Tensor:
    """The inverse of `as_heads(like)`."""
    return y.transpose(1, 2).unflatten(1, like.shape[1:3])


def bias_of_heads(bias: Tensor | None, q: Tensor) -> Tensor | None:
    """The bias that goes with `as_heads(q)`."""
    return None if bias is None else bias.expand(-1, q.shape[1], q.shape[2], -1, -1).flatten(1, 2)


class SecondOrder(torch.autograd.Function):
    """The identity on a fused kernel's output, which makes it twice differentiable.

    An ordinary backward pass goes on into the kernel's. One that builds a graph differentiates
    `formula(*inputs)` instead; that is None if the kernel drew random numbers.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, formula: Callable[..., Tensor] | None, *inputs: Tensor | None) -> Tensor:
        ctx.formula = formula
        ctx.save_for_backward(*inputs)  # the kernel keeps them anyway
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[2:]
        if not torch.is_grad_enabled():
            return grad, None, *(None for _ in needed)
        if ctx.formula is None:
            raise RuntimeError('With attention dropout, create_graph=True needs set_attention_backend("math").')
        inputs: list[Any] = [t if t is None else t.view_as(t) for t in ctx.saved_tensors]  # one may derive from another
        leaves = [tensor for tensor, need in zip(inputs, needed, strict=True) if need]
        grads = iter(torch.autograd.grad(ctx.formula(*inputs), leaves, grad, create_graph=True, allow_unused=True))
        return None, None, *(next(grads) if need else None for need in needed)
