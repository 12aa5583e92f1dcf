"""Move a map's tokens into their windows and back."""

from typing import Any

import torch
from torch import Tensor

from .layout import Layout, Windows, overlapping_keys
from .modes import current_mode, is_dynamic, is_eager, leaf


@leaf
def into_windows(x: Tensor, layout: Layout) -> Tensor:
    """(batch, ..., dim) -> (batch * windows, slots, dim), where each window is a sequence of its own."""
    windows = layout.windows
    if windows is None or windows.keys is not None:
        return x
    count, slots = windows.token_of_slot.shape
    return _to_slots(x, windows, x.shape[-1], windows.empty).reshape(windows.images * count, slots, x.shape[-1])


@leaf
def out_of_windows(y: Tensor, layout: Layout, x: Tensor) -> Tensor:
    """The inverse of `into_windows(x, layout)`."""
    windows = layout.windows
    if windows is None or windows.keys is not None:
        return y
    return _to_tokens(y, windows, x.shape[-1]).reshape(x.shape)


def into_tiles(x: Tensor, layout: Layout) -> Tensor:
    """The patches of (images, tokens, heads, dim) as the queries of tiles, (images, tiles, heads, slots, dim)."""
    windows, keys = layout.windows, overlapping_keys(layout)
    assert windows is not None and keys is not None
    (images, _, heads, dim), (tiles, slots) = x.shape, keys.query_coords.shape[1:3]
    y = _to_slots(x[:, layout.num_prefix :], windows, heads * dim, None)  # nothing reads an empty slot's output
    return y.reshape(images, slots, tiles, heads, dim).permute(0, 2, 3, 1, 4)


def out_of_tiles(y: Tensor, layout: Layout) -> Tensor:
    """The inverse of `into_tiles`: (images, patches, heads, dim)."""
    windows = layout.windows
    assert windows is not None
    images, _, heads, _, dim = y.shape
    patches = layout.coords.shape[1] - layout.num_prefix
    return _to_tokens(y.permute(0, 3, 1, 2, 4), windows, heads * dim).reshape(images, patches, heads, dim)


def gather_keys(x: Tensor, token_of_slot: Tensor) -> Tensor:
    """As `into_tiles`, where many tiles take a token. An embedding's backward pass sums in float32, in one order."""
    rows = x.reshape(x.shape[0] * x.shape[1], x.shape[2] * x.shape[3])
    return torch.nn.functional.embedding(token_of_slot, rows).unflatten(3, x.shape[2:]).permute(0, 2, 3, 1, 4)


def _to_slots(x: Tensor, windows: Windows, dim: int, zeroed: Tensor | None) -> Tensor:
    tokens = x.reshape(windows.images, windows.slot_of_token.shape[0], dim)
    if _is_whole_map(windows):
        return tokens
    return _move(tokens, windows.token_of_slot.flatten(), zeroed, windows.slot_of_token, windows.left_out)


def _to_tokens(y: Tensor, windows: Windows, dim: int) -> Tensor:
    token_of_slot = windows.token_of_slot.flatten()
    slots = y.reshape(windows.images, token_of_slot.shape[0], dim)
    if _is_whole_map(windows):
        return slots
    return _move(slots, windows.slot_of_token, windows.left_out, token_of_slot, windows.empty)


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
    if is_eager() and x.is_cpu and x.shape[0] == 1:  # only along the first axis does a CPU use threads and strides
        y = x.squeeze(0).index_select(0, index)[None]
    else:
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
