"""Second derivatives through a kernel that has only first ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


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
        # One input may derive from another, so each is differentiated through a view of its own.
        inputs = [None if x is None else x.view_as(x) for x in ctx.saved_tensors]
        leaves = [x for x, need in zip(inputs, needed, strict=True) if need and x is not None]
        grads = iter(torch.autograd.grad(ctx.formula(*inputs), leaves, grad, create_graph=True, allow_unused=True))
        return None, None, *(next(grads) if need else None for need in needed)
