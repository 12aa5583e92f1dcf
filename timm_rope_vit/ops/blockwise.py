"""Attention a few queries at a time, storing nothing of a block: the backward pass computes it again.

One `torch.utils.checkpoint` per block would do the same, but its small, long-lived outputs split
the heap between the blocks' large temporaries, which more than doubles a CPU step's memory.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import get_device_states, set_device_states

BlockFunction = Callable[..., Tensor]


def map_blocks(function: BlockFunction, spans: Sequence[slice], is_random: bool, q: Tensor, *shared: Tensor) -> Tensor:
    """Join `function(span, q[:, :, span], *shared)` along the tokens, over spans that cover them."""
    joined: Tensor = _MapBlocks.apply(function, spans, is_random, q, *shared)
    return joined


class _MapBlocks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, function: BlockFunction, spans: Sequence[slice], is_random: bool, q: Tensor, *shared: Tensor
    ) -> Tensor:
        ctx.function, ctx.spans = function, spans
        ctx.rng = (torch.get_rng_state(), *get_device_states(q)) if is_random else None
        ctx.save_for_backward(q, *shared)
        output = torch.empty_like(q)
        # Which kernel runs depends on what needs a gradient, and so do the random numbers that it draws.
        needed = [is_random and need for need in ctx.needs_input_grad[3:]]
        with saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing):
            for span in spans:
                output[:, :, span] = _run_block(function, span, needed, q, *shared)[0].detach()
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, *shared = ctx.saved_tensors
        needed = ctx.needs_input_grad[3:]
        # Many blocks add to each shared gradient, which 16 bits would round away.
        totals = [torch.zeros_like(t, dtype=torch.promote_types(t.dtype, torch.float32)) for t in (q, *shared)]
        cpu_state, devices, device_states = ctx.rng or (None, (), ())
        with torch.random.fork_rng(devices, enabled=cpu_state is not None, device_type=q.device.type):
            if cpu_state is not None:
                torch.set_rng_state(cpu_state)
                set_device_states(devices, device_states, device_type=q.device.type if devices else None)
            for span in ctx.spans:
                output, leaves = _run_block(ctx.function, span, needed, q, *shared)
                if output.requires_grad:
                    output.backward(grad[:, :, span])
                for total, leaf in zip((totals[0][:, :, span], *totals[1:]), leaves, strict=True):
                    if leaf.grad is not None:
                        total += leaf.grad
        return None, None, None, *(total if need else None for total, need in zip(totals, needed, strict=True))


def _run_block(
    function: BlockFunction, span: slice, needs_grad: Sequence[bool], q: Tensor, *shared: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """A block's output, and the inputs of its own small graph."""
    leaves = [t.detach().requires_grad_(need) for t, need in zip((q[:, :, span], *shared), needs_grad, strict=True)]
    with torch.enable_grad():
        return function(span, *leaves), leaves
