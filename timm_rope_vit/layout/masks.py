"""Attention masks, in the one form that every kernel reads alike: 4-D, additive, and with no empty row."""

import torch
from torch import Tensor

from ..system.modes import compute_dtype


def additive(allowed: Tensor, x: Tensor) -> Tensor:
    """A boolean mask as zeros and minus infinities, in the dtype of the logits that `x` will give."""
    return torch.full_like(allowed, float("-inf"), dtype=compute_dtype(x)).masked_fill(allowed, 0.0)


def checked_mask(mask: Tensor, x: Tensor, tokens: int) -> Tensor:
    """A user's `attn_mask` in that form, but for its empty rows. It is checked against the batch `x`."""
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise ValueError(
            "attn_mask must be boolean (true attends) or floating point (added to the logits). "
            "If these are image_sizes, pass them by that keyword."
        )
    shape = [1] * (4 - mask.ndim) + list(mask.shape)
    broadcasts = shape[0] in (x.shape[0], 1) and shape[2] in (tokens, 1) and shape[3] in (tokens, 1)
    if len(shape) > 4 or not broadcasts:
        raise ValueError(f"attn_mask must broadcast to ({x.shape[0]}, heads, {tokens}, {tokens}), not be {shape}.")
    added = additive(mask, x) if mask.dtype == torch.bool else mask.to(compute_dtype(x))
    return added.reshape(shape)


def open_fully_masked_rows(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The mask with its fully masked rows opened, since kernels disagree on them, and which rows those are."""
    fully_masked = (mask == float("-inf")).all(dim=-1, keepdim=True)
    return mask.masked_fill(fully_masked, 0.0), fully_masked
