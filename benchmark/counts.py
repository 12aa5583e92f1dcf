"""The operations that a GPU would launch, and the bytes that they name, counted on meta tensors. It is no timing."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_any, tree_leaves
from workloads import Workload

from timm_rope_vit import set_attention_backend

_LAUNCH_NOTHING = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "lift_fresh"}


class Count(TorchDispatchMode):
    """Each operation reads its inputs and writes its outputs once. A view is free."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func.namespace == "timm_rope_vit" and "triton" not in args:  # made of PyTorch's operations: look inside
            with self:
                return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args)
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if not func.is_view and tree_any(torch.is_tensor, result) and name not in _LAUNCH_NOTHING:
            self.operations[name] += 1
            self.bytes[name] += _size(tree_leaves((args[name == "copy_" :], result)))
        return result


def _size(values: Iterable[Any]) -> int:
    """A broadcast axis is read once."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    return sum(t.element_size() * t[tuple(slice(None if step else 1) for step in t.stride())].numel() for t in tensors)


class FusedAttention(TorchFunctionMode):
    """On meta tensors SDPA would fall back to its formula. Call the kernel that CUDA would pick."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func is not F.scaled_dot_product_attention:
            return func(*args, **kwargs or {})
        q, k, v = (x[None] if x.ndim == 3 else x for x in args)  # timm's SAM folds the heads into the batch
        bias = kwargs.get("attn_mask")
        bias = bias if bias is None else bias.expand(*q.shape[:3], k.shape[2])
        y = torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, bias, q.requires_grad)[0]
        return y.squeeze(0) if args[0].ndim == 3 else y


def count(workload: Workload) -> Count:
    set_attention_backend(rotation=workload.rotation)
    train, size = workload.train, workload.size
    model = workload.create_model("meta").to(torch.bfloat16)
    for parameter in model.parameters():  # a step adds to the gradients
        parameter.grad = torch.empty_like(parameter)
    images = torch.empty(workload.batch, 3, size, size, device="meta", dtype=torch.bfloat16)
    sizes = {"image_sizes": torch.full((workload.batch, 2), size, device="meta")} if workload.padded else {}
    with torch.set_grad_enabled(train), FusedAttention(), Count() as counted:
        logits = model(images, **sizes)
        if train:
            logits.sum().backward()
    return counted


def counts_table(rows: Iterable[Workload]) -> str:
    lines = ["| A count, not a timing: operations, GB (bf16) | Inference | Training |", "|---|---|---|"]
    for row in rows:
        both = (count(replace(row, train=train)) for train in (False, True))
        cells = (f"{c.operations.total():,}, {c.bytes.total() / 1e9:.1f}" for c in both)
        words = [row.model, f"{row.size} px", f"batch {row.batch}", *(f"{k}={v}" for k, v in row.arguments.items())]
        words += ["triton"] * (row.rotation == "triton") + ["padded"] * row.padded
        lines.append(f"| {' | '.join((', '.join(words), *cells))} |")
    return "\n".join(lines)
