"""Swin's attention: the same two position slots, within shifted windows of a map of any size."""

from typing import Any

import torch
from timm.layers import register_notrace_module
from torch import Tensor

from ..ops.attention import attention_weights
from ..ops.window_attention import attend_in_windows
from ..ops.windows import Windows, windows_of
from .attention import AttentionBase
from .checks import saved_size


@register_notrace_module
class WindowAttention(AttentionBase):
    """Attention within the windows of a (batch, height, width, dim) map.

    The encodings always see the full window as their grid, so on a smaller map an offset keeps its
    angle and its bias.
    """

    window: Tensor

    def __init__(self, dim: int, num_heads: int, window_size: tuple[int, int], shifted: bool, **kwargs: Any) -> None:
        super().__init__(dim, num_heads, **kwargs)
        self.window_size = window_size
        self.shifted = shifted
        # Saved only so that loading can refuse weights from another window: no other shape shows it.
        self.register_buffer("window", torch.tensor(window_size, device=kwargs.get("device")))

    def forward(self, x: Tensor) -> Tensor:
        batch, height, width, dim = x.shape
        windows = windows_of(x, self.window_size, self.shifted)
        q, k, v = self._project(_partition(x, windows), self.window_size, windows.positions)
        bias = self._window_bias(windows, q.dtype)
        y = self._output(attend_in_windows(q, k, v, bias, batch, self.scale, self._dropout_rate()).flatten(2))
        y = y.reshape(batch, windows.token_of_slot.numel(), dim).index_select(1, windows.slot_of_token)
        return y.reshape(batch, height, width, dim)

    def _window_bias(self, windows: Windows, dtype: torch.dtype) -> Tensor | None:
        """Bias and mask together, (windows or 1, heads or 1, slots, slots)."""
        bias = self._bias(self.window_size, windows.positions)
        mask = windows.mask
        if mask is None:
            return bias
        if bias is None:
            bias = torch.zeros([1], dtype=dtype, device=mask.device)
        return torch.where(mask, bias.to(dtype), float("-inf"))

    def _weights(self, x: Tensor) -> tuple[Tensor, Windows]:
        """The attention weights, (batch, windows, heads, slots, slots), and the windows they refer to."""
        windows = windows_of(x, self.window_size, self.shifted)
        q, k, _ = self._project(_partition(x, windows), self.window_size, windows.positions)
        q, k = (t.unflatten(0, (len(x), len(windows.token_of_slot))).transpose(2, 3) for t in (q, k))
        return attention_weights(q, k, self._window_bias(windows, q.dtype), self.scale), windows

    def set_window_size(self, window_size: tuple[int, int]) -> None:
        self.window_size = window_size
        self.reset_parameters()
        resize = getattr(self.rel_bias, "set_grid", None)
        if resize is not None:
            resize(window_size)

    def reset_parameters(self) -> None:
        self.window = torch.tensor(self.window_size, device=self.window.device)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        saved = state_dict.get(prefix + "window")
        if saved is not None and not saved.is_meta:
            window = saved_size(saved)
            if window != self.window_size:
                raise ValueError(
                    f"{prefix[:-1]} was trained with window_size={window}, but the model has {self.window_size}. "
                    "Build it with the first; set_input_size(window_size=...) then changes the window."
                )
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return f"window_size={self.window_size}, shifted={self.shifted}"


def _partition(x: Tensor, windows: Windows) -> Tensor:
    """(batch, height, width, dim) -> (batch * windows, slots, dim)."""
    count, slots = windows.token_of_slot.shape
    tokens = x.flatten(1, 2).index_select(1, windows.token_of_slot.flatten())
    return tokens.reshape(x.shape[0] * count, slots, x.shape[3])
