"""The operations that a GPU would launch, and the bytes that they name, counted on meta tensors. It is no timing."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_any, tree_leaves

from timm_rope_vit import set_attention_backend

BATCH = 128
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
        q, k, v = args
        bias = kwargs.get("attn_mask")
        bias = bias if bias is None else bias.expand(*q.shape[:3], k.shape[2])
        return torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, bias, q.requires_grad)[0]


def count(name: str, train: bool, rotation: Any = "torch") -> Count:
    set_attention_backend(rotation=rotation)
    model = timm.create_model(name).to("meta", torch.bfloat16).train(train)
    for parameter in model.parameters():  # a step adds to the gradients
        parameter.grad = torch.empty_like(parameter)
    images = torch.empty(BATCH, 3, 224, 224, device="meta", dtype=torch.bfloat16)
    with torch.set_grad_enabled(train), FusedAttention(), Count() as counted:
        logits = model(images)
        if train:
            logits.sum().backward()
    return counted


def counts_table(rows: Iterable[tuple[str, str]]) -> str:
    lines = [f"| A count, not a timing: operations, GB (bf16, batch {BATCH}) | Inference | Training |", "|---|---|---|"]
    for name, rotation in rows:
        both = (count(name, train, rotation) for train in (False, True))
        cells = (f"{c.operations.total():,}, {c.bytes.total() / 1e9:.1f}" for c in both)
        lines.append(f"| {' | '.join((name + ' + triton' * (rotation == 'triton'), *cells))} |")
    return "\n".join(lines)
