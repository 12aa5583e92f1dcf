"""What PyTorch is doing with a call: running it, recording it, transforming it or casting it."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.fx.experimental.symbolic_shapes import has_static_value

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def leaf(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Make FX record a function as one call, wherever it is imported, so that it may branch on shapes."""

    @functools.wraps(function)
    def recorded(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        for argument in (*args, *kwargs.values()):
            for value in argument if isinstance(argument, list) else (argument,):
                if isinstance(value, torch.fx.Proxy):
                    return value.tracer.create_proxy("call_function", recorded, args, kwargs)  # type: ignore[return-value]
        return function(*args, **kwargs)

    recorded.__prepare_scriptable__ = lambda: function  # type: ignore[attr-defined]
    return recorded


def current_mode(inputs: list[Tensor | None] | None = None) -> str:
    """One of "script", "export", "transform", "compile" and "eager".

    "export" includes `torch.jit.trace`. "transform" is `torch.func`, or forward-mode autograd on one of `inputs`.
    """
    if torch.jit.is_scripting():
        return "script"
    if torch.jit.is_tracing() or _is_exporting():
        return "export"
    if torch._C._are_functorch_transforms_active():
        return "transform"
    if torch.compiler.is_compiling():
        return "compile"
    has_tangent = any(x is not None and unpack_dual(x).tangent is not None for x in inputs or ())
    return "transform" if has_tangent else "eager"


@torch.compiler.assume_constant_result  # before torch 2.12, Dynamo itself would answer yes under plain compile
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


def is_dynamic(sizes: list[int]) -> bool:
    """Whether a graph is being recorded for other sizes too. It would keep only one side of a branch on them."""
    if torch.jit.is_scripting():
        return False
    return torch.jit.is_tracing() or not all(map(has_static_value, sizes))


def as_index(x: Tensor) -> Tensor:
    """Core ML's converter computes some integer operations in floats, so an exported graph casts indices back."""
    return x.int().long() if current_mode() == "export" else x


def is_readable(x: Tensor) -> bool:
    """Whether Python can look at the values of `x` without waiting for a device or breaking a graph."""
    return current_mode() == "eager" and x.is_cpu and not is_subclass(x)


@torch.jit.unused
def is_subclass(x: Tensor) -> bool:
    """Such as a fake tensor, which has no values, or one whose own code sees every operation."""
    return type(x) is not Tensor


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype that a linear layer gives `x`."""
    return x.dtype if current_mode() == "script" else _autocast_dtype(x)


@torch.jit.unused
def _autocast_dtype(x: Tensor) -> torch.dtype:
    is_cast = _is_autocast(x) and x.dtype != torch.float64
    return torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    return torch.autocast(x.device.type, enabled=False) if _is_autocast(x) else nullcontext()


def _is_autocast(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)
