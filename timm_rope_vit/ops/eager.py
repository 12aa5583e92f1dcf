"""Tell plain eager execution, where shortcuts are safe, from everything else."""

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import has_static_value

from .backend import selected


def is_capturing() -> bool:
    """Whether a tracer, the compiler or an exporter is recording this call."""
    return torch.jit.is_tracing() or torch.compiler.is_compiling()


def is_dynamic(height: int, width: int) -> bool:
    """Whether a graph is being recorded that must serve other values of this size.

    A recording keeps only the side of a Python branch that its example took, so shortcuts that
    depend on the size must then be skipped. TorchScript keeps both sides.
    """
    dynamic = False
    if not torch.jit.is_scripting():
        is_symbolic = torch.compiler.is_compiling() and not (has_static_value(height) and has_static_value(width))
        dynamic = is_symbolic or torch.jit.is_tracing()
    return dynamic


def is_transforming() -> bool:
    """Whether `torch.func` wraps the tensors, which hides their gradients and forbids writing in place."""
    return torch._C._are_functorch_transforms_active()


def allows_fast_paths(x: Tensor) -> bool:
    """Whether a call on `x` may leave the reference path: to write in place, loop over a size, or use a cache."""
    is_real = type(x) is Tensor and not x.is_meta  # rather than FX's proxy, or a fake or sharded tensor
    return is_real and not is_capturing() and not is_transforming() and selected.attention != "math"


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


def is_plain(layer: nn.Module) -> bool:
    """Whether a layer only computes its formula: no hook, nor a wrapper such as LoRA, alters or keeps its output."""
    return type(layer) in (nn.Linear, nn.Conv2d) and not has_hooks(layer)
