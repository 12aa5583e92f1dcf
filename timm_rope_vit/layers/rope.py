"""Rotary position encodings. Each maps places on a grid to angles; `Attention` does the rotating."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.grid import grid_coords
from ..own_format import fit_rope, size_buffer
from .checks import Device, Size, as_size, check_choice


class _Rope(nn.Module):
    """A token's angles are its coordinates times `freqs`, (2, heads or 1, head_dim / 2), x first."""

    freqs: Tensor
    train_grid: Tensor | None

    def __init__(self, head_dim: int, theta: float, axes: str, coords: str, grid: Size | None, device: Device) -> None:
        super().__init__()
        if head_dim < 4 or head_dim % 4:
            raise ValueError(f"2D RoPE needs a head width that is a multiple of 4, not {head_dim}. Change num_heads.")
        if not 0 < theta < math.inf:
            raise ValueError(f"rope_theta must be a positive number, not {theta}.")
        check_choice("rope_axes", axes, ("xy", "yx"))
        check_choice("rope_coords", coords, ("index", "rescaled", "centered"))
        if coords == "rescaled" and grid is None:
            raise ValueError("Rescaled coordinates map onto the training grid; pass it as grid=(height, width).")
        self.head_dim, self.theta, self.axes, self.coords = head_dim, float(theta), axes, coords
        # Centered coordinates have no use for a training grid. Its absence keeps their checkpoints,
        # which compute another function, from loading under the other two rules.
        self.initial_grid = None if grid is None or coords == "centered" else as_size("grid", grid)
        self.register_buffer("train_grid", size_buffer(self.initial_grid, device) if self.initial_grid else None)
        self.register_load_state_dict_pre_hook(fit_rope)
        if type(self).forward is _Rope.forward:  # a subclass's own is written for a grid alone
            self.takes_coords = True

    def forward(self, grid: list[int], coords: Tensor | None = None) -> Tensor:
        """Angles, (..., heads or 1, head_dim / 2), of the places `coords`, (..., axes), or of the row-major grid."""
        return _angles(self.freqs, grid, coords, self.coords, self.train_grid)

    def reset_parameters(self) -> None:
        self.freqs.detach().copy_(self.initial_freqs())
        if self.initial_grid is not None:
            self.train_grid = size_buffer(self.initial_grid, self.freqs.device)

    def initial_freqs(self) -> Tensor:
        return axial_frequencies(self.head_dim, self.theta, self.axes)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def keep_precision(tensor: Tensor) -> Tensor:  # 16-bit frequencies are off by radians across a large grid
            moved = fn(tensor)
            return tensor.to(moved.device, torch.float32) if moved.element_size() < 4 else moved

        return super()._apply(keep_precision, recurse)

    def extra_repr(self) -> str:
        return f"head_dim={self.head_dim}, theta={self.theta}, axes={self.axes}, coords={self.coords}"


class AxialRope(_Rope):
    """Fixed frequencies: half of the channel pairs turn with the column, half with the row.

    Args:
        head_dim: Channels per head, a multiple of 4.
        theta: Base of the frequencies.
        axes: `"xy"` gives the first half of the pairs to columns, `"yx"` to rows.
        coords: `"index"` counts 0, 1, 2, ...; `"rescaled"` maps any grid onto the extent of the
            training grid; `"centered"` spreads each side over (-2 pi, 2 pi), as DINOv3 does.
        grid: The training grid, which is saved with the weights. `"rescaled"` needs it.
    """

    def __init__(
        self,
        head_dim: int,
        theta: float = 100.0,
        axes: str = "xy",
        coords: str = "index",
        grid: Size | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(head_dim, theta, axes, coords, grid, device)
        self.register_buffer("freqs", _empty_freqs(1, head_dim, device, dtype))
        self.reset_parameters()


class MixedRope(_Rope):
    """Learned frequencies: every pair of every head turns along its own direction.

    They start as the axial pattern, turned by one random angle per head. Keep `freqs` out of weight
    decay. The other arguments are those of `AxialRope`.
    """

    def __init__(
        self,
        head_dim: int,
        num_heads: int,
        theta: float = 10.0,
        axes: str = "xy",
        coords: str = "index",
        grid: Size | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(head_dim, theta, axes, coords, grid, device)
        self.num_heads = num_heads
        self.freqs = nn.Parameter(_empty_freqs(num_heads, head_dim, device, dtype))
        self.reset_parameters()

    def initial_freqs(self) -> Tensor:
        along_x, along_y = super().initial_freqs()
        turn = 2 * math.pi * torch.rand(self.num_heads, 1, device="cpu")
        return torch.stack((along_x * turn.cos() - along_y * turn.sin(), along_x * turn.sin() + along_y * turn.cos()))


@torch.fx.wrap
def _angles(freqs: Tensor, grid: list[int], coords: Tensor | None, rule: str, train_grid: Tensor | None) -> Tensor:
    if freqs.element_size() < 4:
        _warn_of_rounding()
        freqs = freqs.float()
    places = (grid_coords(grid, freqs.device) if coords is None else coords).to(freqs.dtype)
    angles = places  # replaced on the first turn
    for i, along in enumerate(freqs.unbind(0)):
        axis = len(grid) - 1 - i
        at = places[..., axis, None, None]
        if rule == "centered":
            at = 2 * math.pi * (2 * (at + 0.5) / grid[axis] - 1)
        elif rule == "rescaled" and train_grid is not None:
            at = at * train_grid[axis].round() / grid[axis]
        # Broadcast products, because autocast would run a matrix product in 16 bits.
        angles = at * along if i == 0 else torch.addcmul(angles, at, along)
    return angles


@torch.compiler.assume_constant_result  # so that it warns while compiling, and breaks no graph
def _warn_of_rounding() -> None:
    cause = "RoPE's frequencies were cast to 16 bits, which puts its angles off by tenths of a radian. "
    warnings.warn(cause + "Under FSDP, first call fully_shard on each attn.rope, with no mp_policy.", stacklevel=2)


def axial_frequencies(head_dim: int, theta: float, axes: str) -> Tensor:
    """(2, 1, head_dim / 2) float32 frequencies on the CPU: theta^(-4 t / head_dim) along each axis in turn."""
    ladder = theta ** (-4 * torch.arange(head_dim // 4, dtype=torch.float64, device="cpu") / head_dim)
    freqs = torch.block_diag(ladder, ladder).float()[:, None]
    return freqs if axes == "xy" else freqs.flip(0)


def _empty_freqs(heads: int, head_dim: int, device: Device, dtype: torch.dtype | None) -> Tensor:
    wide = torch.promote_types(dtype or torch.get_default_dtype(), torch.float32)
    return torch.empty(2, heads, head_dim // 2, device=device, dtype=wide)
