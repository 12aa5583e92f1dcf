"""The process-wide choice of kernels. It is never saved with a model."""

import importlib
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from ..system.modes import current_mode

AttentionBackend = Literal["auto", "sdpa", "xformers", "math"]
RotationBackend = Literal["torch", "triton"]


@dataclass
class _Selection:
    attention: AttentionBackend = "auto"
    rotation: RotationBackend = "torch"


selected = _Selection()


def set_attention_backend(backend: AttentionBackend = "auto", *, rotation: RotationBackend = "torch") -> None:
    """Choose the kernels that every `Attention` in this process runs on.

    Args:
        backend: `"sdpa"` is PyTorch's fused attention, `"xformers"` is `memory_efficient_attention`,
            `"math"` is the formula in plain operations, whose weights a hook on `attn_drop` sees, and
            `"auto"` picks between SDPA and math for each call.
        rotation: `"triton"` rotates q and k with the Triton kernel, on CUDA.
    """
    for kind, name, names in (("attention", backend, AttentionBackend), ("rotation", rotation, RotationBackend)):
        if name not in get_args(names):
            raise ValueError(f"Unknown {kind} back end {name!r}; choose from {get_args(names)}.")
    if backend == "xformers":
        remedy = "Install xformers 0.0.35, or a later one together with mslk from PyTorch's package index"
        _require("xformers.ops", "memory_efficient_attention", remedy)
    if rotation == "triton":
        _require("triton", "jit", "Install triton")
    selected.attention, selected.rotation = backend, rotation


def is_math_selected() -> bool:
    return False if torch.jit.is_scripting() else selected.attention == "math"  # a script cannot read the selection


def takes_fast_paths(inputs: list[Tensor | None]) -> bool:
    """A script or an exported graph must run without this package, and its operators have no rules for transforms."""
    return current_mode(inputs) in ["eager", "compile"] and not is_math_selected()


def _require(module: str, name: str, remedy: str) -> None:
    try:
        getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise RuntimeError(f"Cannot use {module}.{name}: {error}. {remedy}, or keep the default back end.") from error
