"""`rotate_pairs` in fewer passes over memory.

`qkv` is (sequences, tokens, 3, heads, head_dim), and `angles` is (sequences or 1, tokens, heads or 1, head_dim / 2).
The result is q, k and v.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...system.modes import is_subclass
from ..attention import rotate_pairs

QKV = tuple[Tensor, Tensor, Tensor]


def rotate(qkv: Tensor, angles: Tensor, kernel: str) -> QKV:
    """`rotate_pairs` by a `"complex"` product, two `"real"` ones or a `"triton"` launch."""
    if not torch.is_grad_enabled() or not (qkv.requires_grad or angles.requires_grad):
        qk, v = qkv.split_with_sizes((2, 1), dim=2)
        rotations = _rotations(angles, qkv.dtype, kernel)
        if kernel == "complex" and _is_viewable(qk, rotations.dtype):  # one product needs no operator around it
            q, k = (qk.view(rotations.dtype) * rotations).view(qk.dtype).unbind(2)
        else:
            q, k = _rotate_operator([qk], rotations, [], kernel)[0].unbind(2)
        return q, k, v.squeeze(2)
    if kernel == "real" and angles.requires_grad:  # joining the gradients of q and k halves the launches on them
        qk, v = _Rotation.apply(qkv, angles, kernel, (2, 1))
        return *qk.unbind(2), v.squeeze(2)
    q, k, v = _Rotation.apply(qkv, angles, kernel, (1, 1, 1))
    return q.squeeze(2), k.squeeze(2), v.squeeze(2)


class _Rotation(torch.autograd.Function):
    """It writes a new qkv, in parts of the given sizes, so that the old one is freed. Attention keeps the new one."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, angles: Tensor, kernel: str, sizes: tuple[int, ...]) -> tuple[Tensor, ...]:
        rotations = _rotations(angles, qkv.dtype, kernel)
        joined, _ = _rotate_operator(qkv.split_with_sizes((2, 1), dim=2), rotations, [], kernel)
        parts = joined.split_with_sizes(sizes, dim=2)
        rotated = parts[:-1] if angles.requires_grad else ()  # q and k give the angles' gradient
        ctx.kernel = kernel
        ctx.save_for_backward(angles, rotations, *rotated)
        return parts

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        angles, rotations, *rotated = ctx.saved_tensors
        grad_angles = None
        if torch.is_grad_enabled():  # only the formula has a derivative
            grad_qkv = torch.stack(rotate_pairs(torch.cat(grads, dim=2), -angles), dim=2)
        elif ctx.kernel == "triton":
            grad_qkv, grad_angles = _rotate_operator(list(grads), -rotations, rotated, "triton")
        else:
            inverse = rotations.mT if ctx.kernel == "real" else rotations.conj()
            grad_qkv, _ = _rotate_operator(list(grads), inverse, [], ctx.kernel)
        if not rotated:
            return grad_qkv, None, None, None
        if grad_angles is None:
            grad_angles = _angle_gradient(rotated, grads)
        shared = [2] + [axis for axis, size in ((0, angles.shape[0]), (3, angles.shape[2])) if size == 1]
        return grad_qkv, grad_angles.sum(shared, dtype=angles.dtype).view(angles.shape), None, None


def _angle_gradient(rotated: Sequence[Tensor], grads: Sequence[Tensor]) -> Tensor:
    """For each rotated pair (y0, y1) with the gradient (g0, g1), it is y0 g1 - y1 g0."""
    total = None
    for y, grad in zip(rotated, grads, strict=False):
        y0, y1 = y[..., 0::2], y[..., 1::2]
        g0, g1 = grad[..., 0::2], grad[..., 1::2]
        total = y0 * g1 if total is None else total.addcmul_(y0, g1)
        total.addcmul_(y1, g0, value=-1)
    assert total is not None
    return total


def _rotations(angles: Tensor, dtype: torch.dtype, kernel: str) -> Tensor:
    """The angles as a kernel takes them: as they are, as complex numbers or as 2 x 2 matrices."""
    if kernel == "triton":
        return angles
    angles = angles.to(torch.promote_types(dtype, torch.float32)).unsqueeze(2)
    if kernel == "complex":
        return torch.complex(angles.cos(), angles.sin())  # torch.polar is not vectorised on a CPU
    phases = _phases.__wrapped__ if is_subclass(angles) else _phases  # a fake tensor must not be kept
    return (angles[..., None, None] + phases(angles.device, angles.dtype)).cos()


@functools.cache
def _phases(device: torch.device, dtype: torch.dtype) -> Tensor:
    """With these, one cosine gives [[cos, -sin], [sin, cos]]."""
    return torch.tensor([[0.0, math.pi / 2], [-math.pi / 2, 0.0]], device=device, dtype=dtype)


def _rotate_parts(parts: list[Tensor], rotations: Tensor, rotated: list[Tensor], kernel: str) -> tuple[Tensor, Tensor]:
    """Join `parts` along their third axis, on which q and k are rotated, and v, if it follows, is not.

    The kernels write their result step by step. In an operator, neither a compiler nor selective checkpointing
    sees that. If `parts` are the gradients of `rotated`, the Triton kernel also gives the angles' gradient.
    """
    joined, grad_angles = _outputs(parts, rotations, rotated, kernel)
    if kernel == "triton":
        from .rotation_triton import launch

        sources = [x for part in parts for x in part.unbind(2)]
        launch(sources, rotations, [part[:, :, 0] for part in rotated], joined, grad_angles)
        return joined, grad_angles
    product = _complex_product if kernel == "complex" else _real_products
    outs = joined.split_with_sizes([part.shape[2] for part in parts], dim=2)
    for i, (part, out) in enumerate(zip(parts, outs, strict=True)):
        is_v = i > 0 and i == len(parts) - 1
        if is_v:
            out.copy_(part)
        else:
            product(part, rotations, out)
    return joined, grad_angles


def _outputs(parts: list[Tensor], rotations: Tensor, rotated: list[Tensor], kernel: str) -> tuple[Tensor, Tensor]:
    sequences, tokens, _, heads, head_dim = parts[0].shape
    joined = parts[0].new_empty(sequences, tokens, sum(part.shape[2] for part in parts), heads, head_dim)
    angles_shape = (sequences, tokens, 1, heads, head_dim // 2) if rotated else (0,)
    return joined, joined.new_empty(angles_shape, dtype=torch.promote_types(joined.dtype, torch.float32))


# `custom_op` would add Python wrappers that take longer than rotating one image does.
torch.library.define("timm_rope_vit::rotate", torch.library.infer_schema(_rotate_parts, mutates_args=()))
torch.library.impl("timm_rope_vit::rotate", "default", _rotate_parts)
torch.library.register_fake("timm_rope_vit::rotate", _outputs)
_rotate_operator = torch.ops.timm_rope_vit.rotate.default


def _is_viewable(x: Tensor, as_complex: torch.dtype) -> bool:
    is_aligned = x.stride(-1) == 1 and not any(step % 2 for step in (*x.stride()[:-1], x.storage_offset()))
    return is_aligned and as_complex.itemsize == 2 * x.element_size()


def _complex_product(x: Tensor, rotations: Tensor, out: Tensor) -> None:
    if _is_viewable(x, rotations.dtype):
        torch.mul(x.view(rotations.dtype), rotations, out=out.view(rotations.dtype))
    else:
        wide = rotations.real.new_empty(x.shape).copy_(x)
        wide.view(rotations.dtype).mul_(rotations)
        out.copy_(wide)


def _real_products(x: Tensor, rotations: Tensor, out: Tensor) -> None:
    """(a, b) -> a (cos, sin) + b (-sin, cos). There is no complex bf16, and this needs no copy in float32."""
    a, b = x.unflatten(-1, (-1, 2)).split(1, dim=-1)
    torch.mul(a, rotations[..., 0], out=out.unflatten(-1, (-1, 2))).addcmul_(b, rotations[..., 1])
