"""Rotate the channel pairs of q and k: a plain reference, and an in-place version for eager mode.

Both take `qkv` of shape (batch, tokens, 3, heads, head_dim) and `angles` of shape
(batch or 1, tokens - num_prefix, heads or 1, head_dim / 2), and return q, k and v, each
(batch, tokens, heads, head_dim). The first `num_prefix` tokens and all of v stay as they are.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from .backend import selected
from .eager import allows_fast_paths


def rotate_qk(qkv: Tensor, angles: Tensor, num_prefix: int) -> list[Tensor]:
    """The rotation in real arithmetic, which can be scripted, compiled and exported."""
    angles = F.pad(angles, (0, 0, 0, 0, num_prefix, 0))  # an angle of zero is the identity
    cos, sin = angles.cos(), angles.sin()
    q, k, v = qkv.unbind(2)
    return [_rotate_pairs(q, cos, sin), _rotate_pairs(k, cos, sin), v]


def _rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x[..., 0::2], x[..., 1::2]
    return torch.stack((a * cos - b * sin, a * sin + b * cos), dim=-1).flatten(3).to(x.dtype)


def can_rotate_in_place(qkv: Tensor) -> bool:
    """Whether `rotate_qk_` may stand in for `rotate_qk`."""
    return allows_fast_paths(qkv) and (qkv.is_cpu or qkv.is_cuda) and qkv.numel() > 0 and qkv.is_contiguous()


def rotate_qk_(qkv: Tensor, angles: Tensor, num_prefix: int) -> list[Tensor]:
    """The rotation in place. It consumes `qkv`: use only the returned views of it afterwards."""
    if torch.is_grad_enabled():
        return list(_RotateAndSplit.apply(qkv, angles, num_prefix))
    _turn_(qkv, angles, num_prefix)
    return list(qkv.unbind(2))


class _RotateAndSplit(torch.autograd.Function):
    """Splitting here lets `backward` pack the three gradients into a buffer that it may overwrite.

    `qkv` is not marked dirty, as nothing reads it again: a linear layer returns a view, and autograd
    would replay a dirty view with two more copies of the gradient.
    """

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, angles: Tensor, num_prefix: int) -> tuple[Tensor, ...]:
        _turn_(qkv, angles, num_prefix)
        ctx.num_prefix = num_prefix
        # Attention keeps the rotated q and k for its own backward, so saving them costs nothing.
        ctx.save_for_backward(angles, qkv.detach() if ctx.needs_input_grad[1] else None)
        return qkv.unbind(2)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None, None]:
        angles, rotated = ctx.saved_tensors
        grad = torch.stack(grads, dim=2).contiguous()
        grad_angles = _turn_(grad, -angles, ctx.num_prefix, rotated)
        return grad, None if grad_angles is None else grad_angles.sum_to_size(angles.shape), None


def _turn_(qkv: Tensor, angles: Tensor, num_prefix: int, rotated: Tensor | None = None) -> Tensor | None:
    """Turn the pairs of q and k in place.

    In the backward pass `qkv` is the gradient. Given `rotated`, the forward's output, this also
    returns the gradient of the angles, (batch, tokens - num_prefix, heads, head_dim / 2).
    """
    if selected.rotation == "triton":
        from .rotation_triton import turn_

        return turn_(qkv, angles, num_prefix, rotated)

    qk = qkv[:, num_prefix:, :2]
    wide = qk.to(torch.promote_types(qk.dtype, torch.float32))  # qk itself, unless it is 16-bit
    grad_angles = None
    if rotated is not None:
        y = rotated[:, num_prefix:, :2]
        grad_angles = (y[..., 0::2] * wide[..., 1::2] - y[..., 1::2] * wide[..., 0::2]).sum(2)
    turns = torch.complex(angles.cos(), angles.sin())  # torch.polar is not vectorised on CPU
    torch.view_as_complex(wide.unflatten(-1, (-1, 2))).mul_(turns.unsqueeze(2))
    if wide is not qk:
        qk.copy_(wide)
    return grad_angles
