"""Attention masks, in the one form that every kernel reads alike: 4-D, additive, and with no empty row."""

import torch
from torch import Tensor

from .modes import compute_dtype


def additive(allowed: Tensor, x: Tensor) -> Tensor:
    """A boolean mask as zeros and minus infinities, in the dtype of the logits that `x` will give."""
    return torch.full_like(allowed, float("-inf"), dtype=compute_dtype(x)).masked_fill(allowed, 0.0)


def as_logits(mask: Tensor, x: Tensor, tokens: int) -> Tensor:
    """A user's `attn_mask`, checked against the batch `x`."""
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise ValueError(
            "attn_mask must be boolean (true attends) or floating point (added to the logits). "
            "If these are image_sizes, pass them by that keyword."
        )
    shape = [1] * (4 - mask.ndim) + list(mask.shape)
    if len(shape) > 4 or shape[0] not in (x.shape[0], 1) or shape[2] not in (tokens, 1) or shape[3] not in (tokens, 1):
        raise ValueError(f"attn_mask must broadcast to ({x.shape[0]}, heads, {tokens}, {tokens}), not be {shape}.")
    return (additive(mask, x) if mask.dtype == torch.bool else mask.to(compute_dtype(x))).reshape(shape)


def without_blind_rows(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The mask with its fully masked rows opened, since kernels disagree on them, and which rows those are."""
    blind = (mask == float("-inf")).all(dim=-1, keepdim=True)
    return mask.masked_fill(blind, 0.0), blind
