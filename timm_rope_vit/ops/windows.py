"""Shifted windows as index arithmetic: padding, shift and partition are one gather, as is their inverse."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from .eager import allows_fast_paths, is_dynamic
from .grid import row_and_column


class Windows(NamedTuple):
    """Where the tokens of a row-major map go, in windows of `slots` tokens each."""

    token_of_slot: Tensor  # (windows, slots); padding repeats a real token, and its output is dropped
    slot_of_token: Tensor  # (height * width,) into the flattened (windows, slots)
    mask: Tensor | None  # (windows, 1, slots, slots), true where a query may see a key; None if all may
    positions: Tensor | None  # (1, slots) within the full window, if the map is smaller than one


def windows_of(x: Tensor, window: tuple[int, int], shifted: bool) -> Windows:
    """The windows of a (batch, height, width, dim) map."""
    size = (x.shape[1], x.shape[2])
    if not torch.jit.is_scripting():
        # A CUDA graph would go on reading a plan after the cache had freed it.
        if allows_fast_paths(x) and not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            return _cached_plan(size, window, shifted, x.device)
    return _plan(size, window, shifted, x.device)


@lru_cache(maxsize=32)
@torch.inference_mode(False)  # a later training step saves the same indices for its backward pass
def _cached_plan(size: tuple[int, int], window: tuple[int, int], shifted: bool, device: torch.device) -> Windows:
    """A plan takes some 70 small kernels, which is more than the rest of a block launches."""
    return _plan(size, window, shifted, device)


def _plan(size: tuple[int, int], window: tuple[int, int], shifted: bool, device: torch.device) -> Windows:
    """Pad a map to whole windows, then roll it by half a window along each side longer than one.

    Tokens that the roll brings together from opposite edges are masked from each other. Padding
    sees only padding, so that no row of the mask is empty.
    """
    height, width = size
    span = window
    needs_mask = True
    positions: Tensor | None = None
    if not is_dynamic(height, width):
        span = (min(height, window[0]), min(width, window[1]))
        rolls = shifted and (height > window[0] or width > window[1])
        needs_mask = rolls or height % span[0] != 0 or width % span[1] != 0
        if span[0] != window[0] or span[1] != window[1]:
            rows, columns = torch.arange(span[0], device=device), torch.arange(span[1], device=device)
            positions = (rows[:, None] * window[1] + columns).reshape(1, -1)

    across = (width + span[1] - 1) // span[1]
    count = (height + span[0] - 1) // span[0] * across
    if not torch.jit.is_scripting():
        if torch.compiler.is_compiling() and is_dynamic(height, width):
            # PyTorch specialises a graph on a length of one. A spare window, whose output is dropped, avoids that.
            count = torch.sym_max(count, 2)  # type: ignore[assignment]
    slots = span[0] * span[1]
    window_y, window_x = row_and_column(torch.arange(count, device=device)[:, None], across)
    slot_y, slot_x = row_and_column(torch.arange(slots, device=device), span[1])
    shift_y, shift_x = _shift(height, window[0], shifted, device), _shift(width, window[1], shifted, device)
    y, wrapped_y = _unroll(window_y * span[0] + slot_y, height, span[0], shift_y)
    x, wrapped_x = _unroll(window_x * span[1] + slot_x, width, span[1], shift_x)
    real = (y < height) & (x < width)

    mask: Tensor | None = None
    if needs_mask:
        region = torch.where(real, 2 * wrapped_y + wrapped_x, -1)
        mask = region[:, None, :, None] == region[:, None, None, :]

    token_y, token_x = row_and_column(torch.arange(height * width, device=device), width)
    rolled_y = _roll(token_y, height, span[0], shift_y)
    rolled_x = _roll(token_x, width, span[1], shift_x)
    window_of_token = rolled_y // span[0] * across + rolled_x // span[1]
    slot_of_token = window_of_token * slots + rolled_y % span[0] * span[1] + rolled_x % span[1]
    return Windows(torch.where(real, y * width + x, 0), slot_of_token, mask, positions)


def _shift(side: int, window: int, shifted: bool, device: torch.device) -> Tensor:
    # Decided by a tensor, so that one captured graph serves maps on both sides of the window size.
    longer = torch.ones([1], dtype=torch.long, device=device) * side > window
    return longer.long() * (window // 2 if shifted else 0)


def _padded(side: int, span: int) -> int:
    return (side + span - 1) // span * span


def _unroll(rolled: Tensor, side: int, span: int, shift: Tensor) -> tuple[Tensor, Tensor]:
    """Coordinates on the padded map, and 1 where the roll carried them over its edge."""
    wrapped = (rolled + shift >= _padded(side, span)).long()
    return rolled + shift - wrapped * _padded(side, span), wrapped


def _roll(coordinate: Tensor, side: int, span: int, shift: Tensor) -> Tensor:
    return coordinate - shift + (coordinate < shift).long() * _padded(side, span)
