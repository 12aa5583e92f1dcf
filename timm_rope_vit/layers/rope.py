"""2D rotary position encodings. Each maps a grid to angles; `Attention` does the rotating."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.grid import grid_coords
from .checks import as_size, check_choice, saved_size, size_buffer


class _Rope(nn.Module):
    """A token's angles are its coordinates times `freqs`, (2, heads or 1, head_dim / 2), x first."""

    freqs: Tensor
    train_grid: Tensor | None

    def __init__(
        self,
        head_dim: int,
        theta: float,
        axes: str,
        coords: str,
        grid: int | tuple[int, int] | None,
        device: torch.device | str | None,
    ) -> None:
        super().__init__()
        if head_dim < 4 or head_dim % 4:
            raise ValueError(
                f"2D RoPE turns pairs of channels along two axes, so the head width must be a multiple of 4, "
                f"not {head_dim}. Change the width or num_heads."
            )
        if not 0 < theta < math.inf:
            raise ValueError(f"rope_theta must be a positive number, not {theta}.")
        check_choice("rope_axes", axes, ("xy", "yx"))
        check_choice("rope_coords", coords, ("index", "rescaled", "centered"))
        if coords == "rescaled" and grid is None:
            raise ValueError("Rescaled coordinates map onto the training grid; pass it as grid=(height, width).")
        self.head_dim = head_dim
        self.theta = float(theta)
        self.axes = axes
        self.coords = coords
        # Centered coordinates have no use for a training grid. Its absence keeps their checkpoints,
        # which compute another function, from loading under the other two rules.
        self.initial_grid = None if grid is None or coords == "centered" else as_size("grid", grid)
        train_grid = None if self.initial_grid is None else size_buffer(self.initial_grid, device)
        self.register_buffer("train_grid", train_grid)
        if type(self).forward is _Rope.forward:  # a subclass's own is written for a grid alone
            self.takes_coords = True

    def forward(self, grid: list[int], coords: Tensor | None = None) -> Tensor:
        """Angles in float32 or wider, (height * width, heads or 1, head_dim / 2), in row-major order.

        Given `coords`, (..., axes) places on the grid, the result is (..., heads or 1, head_dim / 2).
        """
        return _angles(self.freqs, grid, coords, self.coords, self.train_grid)

    def reset_parameters(self) -> None:
        with torch.no_grad():
            self.freqs.copy_(self._initial_freqs())
            if self.initial_grid is not None:
                self.get_buffer("train_grid").copy_(size_buffer(self.initial_grid))

    def _initial_freqs(self) -> Tensor:
        return axial_frequencies(self.head_dim, self.theta, self.axes)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # 16-bit frequencies would be off by whole radians across a large grid.
        def keep_precision(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            if moved.is_floating_point() and moved.element_size() < 4:
                return tensor.to(moved.device, torch.float32)
            return moved

        return super()._apply(keep_precision, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        saved = state_dict.get(prefix + "freqs")
        if saved is not None:
            if saved.shape != self.freqs.shape:
                raise ValueError(
                    f"{prefix}freqs is {tuple(saved.shape)} in the checkpoint but {tuple(self.freqs.shape)} here. "
                    "Build the model with the checkpoint's rope (axial or mixed), width and num_heads."
                )
            state_dict[prefix + "freqs"] = self._accept(saved).to(self.freqs.dtype)
        grid = state_dict.get(prefix + "train_grid")
        if grid is not None and not grid.is_meta:
            state_dict[prefix + "train_grid"] = size_buffer(saved_size(grid, self.initial_grid), grid.device)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _accept(self, saved: Tensor) -> Tensor:
        return saved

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
        grid: int | tuple[int, int] | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(head_dim, theta, axes, coords, grid, device)
        self.register_buffer("freqs", _empty_freqs(1, head_dim, device, dtype))
        self.reset_parameters()

    def _accept(self, saved: Tensor) -> Tensor:
        if saved.is_meta:
            return saved
        own = self._initial_freqs()
        # A checkpoint may have been stored in 16 bits; the exact frequencies then replace the rounded ones.
        roundings = (own.to(dtype).float() for dtype in (torch.float32, torch.float16, torch.bfloat16))
        if not any(torch.allclose(saved.cpu().float(), rounded, rtol=1e-4, atol=1e-6) for rounded in roundings):
            axes = "xy" if saved[0, 0, 0] > saved[1, 0, 0] else "yx"
            ladder = saved.sum(dim=(0, 1))[: self.head_dim // 4]
            theta = float(ladder[-1]) ** (-len(ladder) / max(len(ladder) - 1, 1))
            raise ValueError(
                f"These weights were trained with rope_theta={theta:.5g} and rope_axes={axes!r}, but the model "
                f"has rope_theta={self.theta:.5g} and rope_axes={self.axes!r}. Build it with the first pair."
            )
        return own.to(saved.device)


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
        grid: int | tuple[int, int] | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(head_dim, theta, axes, coords, grid, device)
        self.num_heads = num_heads
        self.freqs = nn.Parameter(_empty_freqs(num_heads, head_dim, device, dtype))
        self.reset_parameters()

    def _initial_freqs(self) -> Tensor:
        along_x, along_y = super()._initial_freqs()
        turn = 2 * math.pi * torch.rand(self.num_heads, 1, device="cpu")
        return torch.stack((along_x * turn.cos() - along_y * turn.sin(), along_x * turn.sin() + along_y * turn.cos()))


@torch.fx.wrap
def _angles(freqs: Tensor, grid: list[int], coords: Tensor | None, rule: str, train_grid: Tensor | None) -> Tensor:
    if freqs.element_size() < 4:
        _warn_of_rounding()
        freqs = freqs.float()
    places = (grid_coords(grid, freqs.device) if coords is None else coords).to(freqs.dtype)
    angles: Tensor | None = None
    for axis in range(len(grid) - 1, -1, -1):
        at, along = places[..., axis, None, None], freqs[len(grid) - 1 - axis]
        if rule == "centered":
            at = 2 * math.pi * (2 * (at + 0.5) / grid[axis] - 1)
        elif rule == "rescaled" and train_grid is not None:
            at = at * train_grid[axis].round() / grid[axis]
        # Broadcast products, because autocast would run a matrix product in 16 bits.
        angles = at * along if angles is None else torch.addcmul(angles, at, along)
    assert angles is not None
    return angles


@torch.compiler.assume_constant_result  # so that it warns while compiling, and breaks no graph
def _warn_of_rounding() -> None:
    warnings.warn(
        "RoPE's frequencies were cast to 16 bits, which puts its angles off by tenths of a radian. Under FSDP, call "
        "fully_shard on each block's attn.rope first, with no mixed precision policy.",
        stacklevel=2,
    )


def axial_frequencies(head_dim: int, theta: float, axes: str) -> Tensor:
    """(2, 1, head_dim / 2) float32 frequencies on the CPU: theta^(-4 t / head_dim) along each axis in turn."""
    ladder = theta ** (-4 * torch.arange(head_dim // 4, dtype=torch.float64, device="cpu") / head_dim)
    freqs = torch.block_diag(ladder, ladder).float()[:, None]
    return freqs if axes == "xy" else freqs.flip(0)


def _empty_freqs(heads: int, head_dim: int, device: torch.device | str | None, dtype: torch.dtype | None) -> Tensor:
    wide = torch.promote_types(dtype or torch.get_default_dtype(), torch.float32)
    return torch.empty(2, heads, head_dim // 2, device=device, dtype=wide)
