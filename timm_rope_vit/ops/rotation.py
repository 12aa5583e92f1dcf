"""Rotate the channel pairs of q and k: the formula, and the same function in fewer passes over memory.

`qkv` is (sequences, tokens, 3, heads, head_dim), and `angles` is (sequences or 1, tokens, heads or 1, head_dim / 2).
The result is q, k and v.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

QKV = tuple[Tensor, Tensor, Tensor]


def rotate_pairs(qkv: Tensor, angles: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The formula, in real arithmetic, which can be scripted, compiled and exported."""
    q, k, v = qkv.unbind(2)
    if angles is None:
        return q, k, v
    cos, sin = angles.cos(), angles.sin()
    return _turn(q, cos, sin), _turn(k, cos, sin), v


def _turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x[..., 0::2], x[..., 1::2]
    return torch.stack((a * cos - b * sin, a * sin + b * cos), dim=-1).flatten(3).to(x.dtype)


def rotate(qkv: Tensor, angles: Tensor, kernel: str) -> QKV:
    """`rotate_pairs` by a `"complex"` product, two `"real"` ones or a `"triton"` launch."""
    if torch.is_grad_enabled() and (qkv.requires_grad or angles.requires_grad):
        return _Rotation.apply(qkv, angles, kernel)
    q, k = _turned([qkv[:, :, :2]], angles, [], kernel)[0].unbind(2)
    return q, k, qkv[:, :, 2]


class _Rotation(torch.autograd.Function):
    """It writes a new qkv, so that the old one is freed, and keeps only that, which attention keeps anyway."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, angles: Tensor, kernel: str) -> QKV:
        q, k, v = _turned([qkv[:, :, :2], qkv[:, :, 2:]], angles, [], kernel)[0].unbind(2)
        ctx.kernel = kernel
        ctx.save_for_backward(angles, *(q, k) if angles.requires_grad else ())
        return q, k, v

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        angles, *rotated = ctx.saved_tensors
        if torch.is_grad_enabled():  # only the formula has a derivative
            grad_qkv = torch.stack(rotate_pairs(torch.stack(grads, dim=2), -angles), dim=2)
            grad_angles = _angle_gradient(rotated, grads[:2]) if rotated else angles
        else:
            grad_qkv, grad_angles = _turned([grad[:, :, None] for grad in grads], -angles, rotated, ctx.kernel)
        return grad_qkv, grad_angles.sum_to_size(angles.shape) if rotated else None, None


@torch.library.custom_op("timm_rope_vit::rotate", mutates_args=())
def _turned(parts: list[Tensor], angles: Tensor, rotated: list[Tensor], kernel: str) -> tuple[Tensor, Tensor]:
    """Join `parts` along their third axis, on which q and k are turned, and v, if it follows, is not.

    If `parts` are the gradients of `rotated`, the second result is that of the angles. The kernels write into
    their results step by step. Inside an operator, neither a compiler nor selective checkpointing sees that.
    """
    joined, grad_angles = _outputs(parts, angles, rotated, kernel)
    if kernel == "triton":
        from .rotation_triton import launch

        launch([x for part in parts for x in part.unbind(2)], angles, rotated, joined, grad_angles)
        return joined, grad_angles
    pairs = list(zip(parts, joined.split([part.shape[2] for part in parts], dim=2), strict=True))
    if joined.shape[2] == 3:
        v, out = pairs.pop()
        out.copy_(v)
    (_complex_products if kernel == "complex" else _real_products)(pairs, angles.to(grad_angles.dtype)[:, :, None])
    return joined, _angle_gradient(rotated, [part[:, :, 0] for part in parts[:2]]) if rotated else grad_angles


def _outputs(parts: list[Tensor], angles: Tensor, rotated: list[Tensor], kernel: str) -> tuple[Tensor, Tensor]:
    (sequences, tokens, _, heads, head_dim), wide = parts[0].shape, torch.promote_types(parts[0].dtype, torch.float32)
    joined = parts[0].new_empty(sequences, tokens, sum(part.shape[2] for part in parts), heads, head_dim)
    return joined, joined.new_empty((sequences, tokens, heads, head_dim // 2) if rotated else 0, dtype=wide)


_turned.register_fake(_outputs)


def _angle_gradient(rotated: Sequence[Tensor], grads: Sequence[Tensor]) -> Tensor:
    """For each rotated pair (y0, y1) with the gradient (g0, g1), it is y0 g1 - y1 g0."""
    total = rotated[0].new_zeros([1], dtype=torch.promote_types(rotated[0].dtype, torch.float32))
    for y, grad in zip(rotated, grads, strict=True):
        total = total.addcmul(y[..., 0::2], grad[..., 1::2]).addcmul_(y[..., 1::2], grad[..., 0::2], value=-1)
    return total.contiguous()


def _complex_products(pairs: Sequence[tuple[Tensor, Tensor]], angles: Tensor) -> None:
    turns = torch.complex(angles.cos(), angles.sin())  # torch.polar is not vectorised on a CPU
    for x, out in pairs:
        holds_complex = x.stride(-1) == 1 and not any(step % 2 for step in (*x.stride()[:-1], x.storage_offset()))
        if x.dtype == angles.dtype and holds_complex:
            torch.mul(x.view(turns.dtype), turns, out=out.view(turns.dtype))
        else:
            wide = angles.new_empty(x.shape).copy_(x)
            wide.view(turns.dtype).mul_(turns)
            out.copy_(wide)


def _real_products(pairs: Sequence[tuple[Tensor, Tensor]], angles: Tensor) -> None:
    """(a, b) -> a (cos, sin) + b (-sin, cos). There is no complex bf16, and this needs no copy in float32."""
    phases = _phases if type(angles) is Tensor else _phases.__wrapped__  # a fake tensor must not be kept
    table = (angles[..., None] + phases(angles.device, angles.dtype)).cos_()  # -sin, cos, sin
    for x, out in pairs:
        a, b = x.unflatten(-1, (-1, 2)).split(1, dim=-1)
        torch.mul(a, table[..., 1:], out=out.unflatten(-1, (-1, 2))).addcmul_(b, table[..., :2])


@functools.cache
def _phases(device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.tensor([math.pi / 2, 0.0, -math.pi / 2], device=device, dtype=dtype)
