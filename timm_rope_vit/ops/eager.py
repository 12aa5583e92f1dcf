"""Tell plain eager execution, where shortcuts are safe, from everything else."""

import torch
from torch import Tensor, nn

from .backend import selected


def is_capturing() -> bool:
    """Whether a tracer, the compiler or an exporter is recording this call.

    A recording keeps only the side of a Python branch that its example took, so shortcuts that
    depend on a size must be skipped while this is true. TorchScript keeps both sides.
    """
    capturing = False
    if not torch.jit.is_scripting():
        capturing = torch.jit.is_tracing() or torch.compiler.is_compiling()
    return capturing


def is_transforming() -> bool:
    """Whether `torch.func` wraps the tensors, which hides their gradients and forbids writing in place."""
    return torch._C._are_functorch_transforms_active()


def allows_fast_paths(x: Tensor) -> bool:
    """Whether a call on `x` may leave the reference path: to write in place, loop over a size, or use a cache."""
    is_plain = type(x) is Tensor and not x.is_meta  # rather than FX's proxy, or a fake or sharded tensor
    return is_plain and not is_capturing() and not is_transforming() and selected.attention != "math"


def has_hooks(module: nn.Module) -> bool:
    """Whether a hook may see, and hold on to, what goes into this module or comes out of it."""
    everywhere = torch.nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or everywhere._global_forward_hooks
        or everywhere._global_forward_pre_hooks
        or everywhere._global_backward_hooks
        or everywhere._global_backward_pre_hooks
    )


def owns_output(linear: nn.Module) -> bool:
    """Whether the caller may overwrite this layer's output: no hook, nor a wrapper such as LoRA, may have kept it."""
    return type(linear) is nn.Linear and not has_hooks(linear)
