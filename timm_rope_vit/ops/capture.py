"""Tell eager execution from graph capture."""

import torch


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
