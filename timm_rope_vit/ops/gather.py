"""Move a map's tokens into their windows and back."""

from typing import Any

import torch
from torch import Tensor

from .layout import Layout, Windows
from .modes import current_mode, is_dynamic


def into_windows(x: Tensor, layout: Layout) -> Tensor:
    """(batch, ..., dim) -> (batch * windows, slots, dim), if the layout has windows."""
    windows = layout.windows
    if windows is None:
        return x
    (count, slots), dim = windows.token_of_slot.shape, x.shape[-1]
    tokens = x.reshape(layout.images, windows.slot_of_token.shape[0], dim)
    if _is_whole_map(windows):
        return tokens
    y = _move(tokens, windows.token_of_slot.flatten(), windows.empty, windows.slot_of_token, windows.left_out)
    return y.reshape(layout.images * count, slots, dim)


def out_of_windows(y: Tensor, layout: Layout, x: Tensor) -> Tensor:
    """The inverse of `into_windows(x, layout)`."""
    windows = layout.windows
    if windows is None:
        return y
    if _is_whole_map(windows):
        return y.reshape(x.shape)
    token_of_slot = windows.token_of_slot.flatten()
    slots = y.reshape(layout.images, token_of_slot.shape[0], x.shape[-1])
    return _move(slots, windows.slot_of_token, windows.left_out, token_of_slot, windows.empty).reshape(x.shape)


def _is_whole_map(windows: Windows) -> bool:
    """A single full window is never shifted, so its tokens stay where they are."""
    return windows.empty is None and windows.token_of_slot.shape[0] == 1


def _move(x: Tensor, index: Tensor, zeroed: Tensor | None, inverse: Tensor, unused: Tensor | None) -> Tensor:
    if not torch.jit.is_scripting():
        if x.requires_grad and current_mode(x) in ("eager", "compile"):
            return _Permutation.apply(x, index, zeroed, inverse, unused)
    return _gather(x, index, zeroed)


def _gather(x: Tensor, index: Tensor, zeroed: Tensor | None) -> Tensor:
    if not torch.jit.is_scripting():
        # Inductor's CPU back end takes minutes to simplify a gather of dynamic size in each kernel that it joins.
        if x.is_cpu and current_mode() == "compile" and is_dynamic([index.shape[0]]):
            return _opaque_rows(x, index, zeroed)
    return _rows(x, index, zeroed)


def _rows(x: Tensor, index: Tensor, zeroed: Tensor | None) -> Tensor:
    y = x.index_select(1, index)
    return y if zeroed is None else y.masked_fill(zeroed, 0.0)


_opaque_rows = torch.library.custom_op("timm_rope_vit::gather_rows", _rows, mutates_args=())
_opaque_rows.register_fake(_rows)


class _Permutation(torch.autograd.Function):
    """A gather that takes no row twice. Its backward pass is the inverse gather, not a sum by atomic adds."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, zeroed: Tensor | None, inverse: Tensor, unused: Any) -> Tensor:
        ctx.save_for_backward(inverse, unused)
        return _gather(x, index, zeroed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _gather(grad, *ctx.saved_tensors), None, None, None, None
