"""What PyTorch is doing with a call: running it, recording it, transforming it or casting it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.fx.experimental.symbolic_shapes import has_static_value

Mode = Literal["eager", "compile", "export", "transform"]


def current_mode(*tensors: Tensor | None) -> Mode:
    """`"export"` includes `torch.jit.trace`, and `"transform"` is `torch.func` or forward-mode autograd."""
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        return "export"
    if torch._C._are_functorch_transforms_active():
        return "transform"
    if torch.compiler.is_compiling():
        return "compile"
    return "transform" if any(t is not None and unpack_dual(t).tangent is not None for t in tensors) else "eager"


def is_dynamic(sizes: list[int]) -> bool:
    """Whether a graph is being recorded that must serve other values of these sizes.

    A recording keeps only the side of a Python branch that its example took, so shortcuts that
    depend on a size must then be skipped. TorchScript keeps both sides.
    """
    if torch.jit.is_scripting():
        return False
    else:
        return torch.jit.is_tracing() or not all(has_static_value(size) for size in sizes)


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype that a linear layer gives `x`."""
    if torch.jit.is_scripting():
        return x.dtype
    else:
        is_cast = _is_autocast(x) and x.dtype != torch.float64
        return torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(x.device.type, enabled=False) if _is_autocast(x) else nullcontext()


def _is_autocast(x: Tensor) -> bool:
    return torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type)
