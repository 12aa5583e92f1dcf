"""The kernels that a plan can name. Each takes and means what `ops.attention.math_attention` does."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...system.modes import without_autocast
from ..attention import math_attention, sdpa


def float32(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, dropout: float) -> Tensor:
    """The formula in at least float32, as SDPA's own fallback is: many CPUs only emulate 16-bit products."""
    wide = torch.promote_types(q.dtype, torch.float32)
    with without_autocast(q):
        return math_attention(q.to(wide), k.to(wide), v.to(wide), bias, scale, dropout).to(q.dtype)


def sdpa_without_cudnn(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, dropout: float) -> Tensor:
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return sdpa(q, k, v, bias, scale, dropout)


def xformers(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, dropout: float) -> Tensor:
    from xformers.ops import memory_efficient_attention

    if bias is not None:
        # The kernel wants the full shape, in rows that start at multiples of 8 elements.
        sequences, queries, heads, _ = q.shape
        keys = k.shape[1]
        bias = F.pad(bias.expand(-1, -1, queries, keys), (0, -keys % 8)).contiguous()
        bias = bias[..., :keys].expand(sequences, heads, queries, keys)
    try:
        return memory_efficient_attention(q, k, v, attn_bias=bias, p=dropout, scale=scale)
    except NotImplementedError as error:
        cause = f"xformers has no kernel for this {q.dtype} input on {q.device}; it needs a supported CUDA GPU"
        raise RuntimeError(f'{cause}. Call set_attention_backend("auto") instead.') from error


KERNELS = {
    "math": math_attention,
    "float32": float32,
    "sdpa": sdpa,
    "sdpa_without_cudnn": sdpa_without_cudnn,
    "xformers": xformers,
}
