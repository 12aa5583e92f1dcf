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
    if is_transformed():
        return "transform"
    if torch.compiler.is_compiling():
        return "compile"
    return "transform" if any(t is not None and unpack_dual(t).tangent is not None for t in tensors) else "eager"


def is_dynamic(sizes: list[int]) -> bool:
    """Whether a graph is being recorded for other sizes too. It would keep only one side of a branch on them."""
    return False if torch.jit.is_scripting() else torch.jit.is_tracing() or not all(map(has_static_value, sizes))


def is_transformed() -> bool:
    """Whether this call is inside `torch.func`."""
    return False if torch.jit.is_scripting() else torch._C._are_functorch_transforms_active()


def is_readable(x: Tensor) -> bool:
    """Whether Python can look at the values of `x` without waiting for a device or breaking a graph."""
    return False if torch.jit.is_scripting() else type(x) is Tensor and x.is_cpu and current_mode() == "eager"


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype that a linear layer gives `x`."""
    if torch.jit.is_scripting():
        return x.dtype
    return torch.get_autocast_dtype(x.device.type) if _is_autocast(x) and x.dtype != torch.float64 else x.dtype


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(x.device.type, enabled=False) if _is_autocast(x) else nullcontext()


def _is_autocast(x: Tensor) -> bool:
    return torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type)
