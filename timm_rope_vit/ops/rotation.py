"""Rotate the channel pairs of q and k: the formula, and an operator that does it in one pass.

q and k are (sequences, tokens, heads, head_dim), and `angles` is (sequences or 1, tokens, heads or 1, head_dim / 2).
"""

from typing import Any

import torch
from torch import Tensor


def rotate_pairs(q: Tensor, k: Tensor, angles: Tensor | None) -> tuple[Tensor, Tensor]:
    """The formula, in real arithmetic, which can be scripted, compiled and exported."""
    if angles is None:
        return q, k
    cos, sin = angles.cos(), angles.sin()
    return _turn(q, cos, sin), _turn(k, cos, sin)


def _turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x[..., 0::2], x[..., 1::2]
    return torch.stack((a * cos - b * sin, a * sin + b * cos), dim=-1).flatten(3).to(x.dtype)


@torch.library.custom_op("timm_rope_vit::rotate", mutates_args=())
def rotate(q: Tensor, k: Tensor, angles: Tensor, kernel: str) -> tuple[Tensor, Tensor]:
    """`rotate_pairs` as a `"complex"` product or a `"triton"` launch. Its backward pass keeps only the outputs."""
    if kernel == "triton":
        from .rotation_triton import launch

        q, k = launch(q, k, angles)
        return q, k
    return _rotate_complex(q, k, angles)


def _rotate_complex(q: Tensor, k: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
    angles = angles.to(torch.promote_types(q.dtype, torch.float32))
    turns = torch.complex(angles.cos(), angles.sin())  # torch.polar is not vectorised on a CPU
    return _multiply(q, turns), _multiply(k, turns)


def _multiply(x: Tensor, turns: Tensor) -> Tensor:
    wide = turns.dtype.to_real()
    product = torch.empty(x.shape, dtype=wide, device=x.device)
    holds_complex = x.stride(-1) == 1 and not any(step % 2 for step in (*x.stride()[:-1], x.storage_offset()))
    source = x if x.dtype == wide and holds_complex else product.copy_(x)
    torch.mul(source.view(turns.dtype), turns, out=product.view(turns.dtype))
    return product.to(x.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, _, angles, ctx.kernel = inputs
    # Attention keeps the rotated q and k for its own backward pass, so saving them costs nothing.
    ctx.save_for_backward(angles, *output if angles.requires_grad else ())


def _backward(ctx: Any, grad_q: Tensor, grad_k: Tensor) -> tuple[Tensor | None, ...]:
    angles, *rotated = ctx.saved_tensors
    builds_graph = torch.is_grad_enabled()  # only the operator itself has a derivative
    if rotated and ctx.kernel == "triton" and not builds_graph:
        from .rotation_triton import rotate_back

        grad_q, grad_k, grad_angles = rotate_back(grad_q, grad_k, -angles, *rotated)
        return grad_q, grad_k, grad_angles.sum_to_size(angles.shape), None
    grad_angles = (
        (_cross(rotated[0], grad_q) + _cross(rotated[1], grad_k)).sum_to_size(angles.shape) if rotated else None
    )
    if ctx.kernel == "complex" and not builds_graph:
        return *_rotate_complex(grad_q, grad_k, -angles), grad_angles, None  # a dispatch costs as much at batch 1
    return *rotate(grad_q, grad_k, -angles, ctx.kernel), grad_angles, None


def _cross(y: Tensor, grad: Tensor) -> Tensor:
    """The gradient of each pair's angle, from the rotated pair and its gradient."""
    grad = grad.to(torch.promote_types(grad.dtype, torch.float32))
    return torch.addcmul(y[..., 0::2] * grad[..., 1::2], y[..., 1::2], grad[..., 0::2], value=-1)


rotate.register_fake(lambda q, k, *_: (q.new_empty(q.shape), k.new_empty(k.shape)))
rotate.register_autograd(_backward, setup_context=_save)
