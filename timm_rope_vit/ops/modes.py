"""What PyTorch is doing with a call: running it, recording it, transforming it or casting it."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.fx.experimental.symbolic_shapes import has_static_value

Mode = Literal["eager", "compile", "export", "transform"]
Function = TypeVar("Function", bound=Callable[..., Any])


def leaf(function: Function) -> Function:
    """Make FX record a function as one call, wherever it is imported, so that it may branch on shapes."""

    @functools.wraps(function)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        for argument in (*args, *kwargs.values()):
            for value in argument if isinstance(argument, list) else (argument,):
                if isinstance(value, torch.fx.Proxy):
                    return value.tracer.create_proxy("call_function", recorded, args, kwargs)
        return function(*args, **kwargs)

    recorded.__prepare_scriptable__ = lambda: function  # type: ignore[attr-defined]
    return recorded  # type: ignore[return-value]


def current_mode(*tensors: Tensor | None) -> Mode:
    """`"export"` includes `torch.jit.trace`, and `"transform"` is `torch.func` or forward-mode autograd."""
    if torch.jit.is_tracing() or _is_exporting():
        return "export"
    if is_transformed():
        return "transform"
    if torch.compiler.is_compiling():
        return "compile"
    return "transform" if any(t is not None and unpack_dual(t).tangent is not None for t in tensors) else "eager"


@torch.compiler.assume_constant_result  # before torch 2.12, Dynamo itself would answer yes under plain compile
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


def is_dynamic(sizes: list[int]) -> bool:
    """Whether a graph is being recorded for other sizes too. It would keep only one side of a branch on them."""
    return False if torch.jit.is_scripting() else torch.jit.is_tracing() or not all(map(has_static_value, sizes))


def is_transformed() -> bool:
    """Whether this call is inside `torch.func`."""
    return False if torch.jit.is_scripting() else torch._C._are_functorch_transforms_active()


def is_eager() -> bool:
    return False if torch.jit.is_scripting() else current_mode() == "eager"


def as_index(x: Tensor) -> Tensor:
    """Core ML's converter computes some integer operations in floats, so an exported graph casts indices back."""
    if torch.jit.is_scripting():
        return x
    return x.int().long() if current_mode() == "export" else x


def is_readable(x: Tensor) -> bool:
    """Whether Python can look at the values of `x` without waiting for a device or breaking a graph."""
    return False if torch.jit.is_scripting() else type(x) is Tensor and x.is_cpu and is_eager()


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype that a linear layer gives `x`."""
    if torch.jit.is_scripting():
        return x.dtype
    return torch.get_autocast_dtype(x.device.type) if _is_autocast(x) and x.dtype != torch.float64 else x.dtype


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(x.device.type, enabled=False) if _is_autocast(x) else nullcontext()


def _is_autocast(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)
