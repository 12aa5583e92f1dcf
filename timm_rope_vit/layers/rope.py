"""Rotary position encodings. Each maps coordinates to angles; `Attention` does the rotating."""

import itertools
import math

import torch
from torch import Tensor, nn

from ..layout.grid import grid_coords, image_side
from ..layout.layout import Layout
from ..system.modes import current_mode, leaf
from .checks import Device, Size, as_size, axes_of, check_choice
from .coordinates import CoordinateEncoding, at_least_float32, check_has_grid
from .saved_sizes import State


class Rope(CoordinateEncoding):
    """A token's angles are its coordinates times `freqs`, (axes, heads or 1, head_dim / 2), last axis first."""

    freqs: Tensor

    def __init__(
        self,
        head_dim: int,
        theta: float,
        axes: str,
        coords: str,
        grid: Size | None,
        device: Device,
        num_axes: int | None,
    ) -> None:
        num_axes = axes_of(grid) if num_axes is None else num_axes
        # Centered coordinates have no use for a training grid. Its absence keeps their checkpoints,
        # which compute another function, from loading under the other two rules.
        train_grid = None if grid is None or coords == "centered" else as_size("grid", grid, num_axes)
        super().__init__(coords, train_grid, device)
        if not 0 < theta < math.inf:
            raise ValueError(f"rope_theta must be a positive number, not {theta}.")
        check_choice("rope_axes", axes, ("xy", "yx"))
        _pairs_per_axis(head_dim, num_axes)
        self.head_dim, self.theta, self.axes, self.num_axes = head_dim, float(theta), axes, num_axes
        self.register_load_state_dict_pre_hook(_fit_freqs)

    def forward(self, grid: list[int], layout: Layout | None = None) -> Tensor:
        """Angles, (..., heads or 1, head_dim / 2), of the row-major grid, or of each of the layout's tokens."""
        return _angles(self.freqs, grid, layout, self.coords, self.train_grid)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.freqs.detach().copy_(self.initial_freqs())

    def initial_freqs(self) -> Tensor:
        return axial_frequencies(self.head_dim, self.theta, self.axes, self.num_axes)

    def extra_repr(self) -> str:
        return f"head_dim={self.head_dim}, theta={self.theta}, axes={self.axes}, coords={self.coords}"


class AxialRope(Rope):
    """Fixed frequencies: each channel pair turns with one axis.

    Two axes take half of the pairs each. Of three, columns and rows each take the whole number nearest to a
    third, and depth takes the rest: 5, 5 and 6 pairs at a head width of 32, and 11, 11 and 10 at 64.

    Args:
        head_dim: Channels per head: an even number, and for two axes a multiple of 4.
        theta: Base of the frequencies.
        axes: `"xy"` gives the first pairs to columns, `"yx"` to rows.
        coords: `"index"` counts 0, 1, 2, ...; `"rescaled"` maps any grid onto the extent of the
            training grid; `"centered"` spreads each side over (-2 pi, 2 pi), as DINOv3 does.
        grid: The training grid, which is saved with the weights. `"rescaled"` needs it.
        num_axes: One, two or three. By default it is the number of sides in `grid`, or else two.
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
        num_axes: int | None = None,
    ) -> None:
        super().__init__(head_dim, theta, axes, coords, grid, device, num_axes)
        shape = (self.num_axes, 1, head_dim // 2)
        self.register_buffer("freqs", torch.empty(shape, device=device, dtype=at_least_float32(dtype)))
        self.reset_parameters()


class MixedRope(Rope):
    """Learned frequencies: every pair of every head turns along its own direction.

    They start as the axial pattern, turned at random for each head. Keep `freqs` out of weight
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
        num_axes: int | None = None,
    ) -> None:
        super().__init__(head_dim, theta, axes, coords, grid, device, num_axes)
        self.num_heads = num_heads
        shape = (self.num_axes, num_heads, head_dim // 2)
        self.freqs = nn.Parameter(torch.empty(shape, device=device, dtype=at_least_float32(dtype)))
        self.reset_parameters()

    def initial_freqs(self) -> Tensor:
        along = list(super().initial_freqs())
        for i, j in itertools.combinations(range(self.num_axes), 2):  # one rotation in each plane
            angle = 2 * math.pi * torch.rand(self.num_heads, 1, device="cpu")
            cos, sin = angle.cos(), angle.sin()
            along[i], along[j] = along[i] * cos - along[j] * sin, along[i] * sin + along[j] * cos
        return torch.stack(along).expand(-1, self.num_heads, -1)


@leaf
def _angles(freqs: Tensor, grid: list[int], layout: Layout | None, rule: str, train_grid: Tensor | None) -> Tensor:
    coords = grid_coords(grid, freqs.device) if layout is None else layout.coords  # (..., axes)
    _check_freqs(freqs, coords)
    saves_launches = current_mode() == "eager"  # converters lack `addcmul`, and products that cast their integers
    if coords.is_floating_point() or rule != "index" or not saves_launches:
        coords = coords.to(freqs.dtype)
    along_axes = list(coords.unsqueeze(-1).unsqueeze(-1).unbind(-3))  # each (..., 1, 1)
    if rule != "index":
        along_axes = _by_rule(along_axes, grid, None if layout is None else layout.grid_sizes, rule, train_grid)
    warp = None if layout is None else layout.warp
    if warp is not None:
        shifts = warp[0] * 2 * math.pi if rule == "centered" else warp[0]  # timm shifts before it multiplies by 2 pi
        along_axes = [(at + shifts[axis]) * warp[1, axis] for axis, at in enumerate(along_axes)]

    # A sum of broadcast products, because autocast would run a matrix product in 16 bits.
    freqs_of_axes = freqs.unbind(0)  # the last axis comes first
    angles = along_axes[-1] * freqs_of_axes[0]
    for i in range(1, len(freqs_of_axes)):
        at = along_axes[-1 - i]
        angles = torch.addcmul(angles, at, freqs_of_axes[i]) if saves_launches else angles + at * freqs_of_axes[i]

    # Otherwise the origin, where prefix tokens lie, has no angle.
    if (rule == "centered" or warp is not None) and layout is not None and layout.num_prefix > 0:
        is_patch = torch.arange(angles.shape[1], device=angles.device) >= layout.num_prefix
        return angles * is_patch[:, None, None]
    return angles


def _by_rule(
    along_axes: list[Tensor], grid: list[int], grid_sizes: Tensor | None, rule: str, train_grid: Tensor | None
) -> list[Tensor]:
    """Indices along each axis as `"rescaled"` or `"centered"` coordinates."""
    check_has_grid(rule, grid)
    coords: list[Tensor] = []
    for axis, at in enumerate(along_axes):
        side = image_side(grid, grid_sizes, axis, at.device)
        side = side[..., None] if at.ndim == 4 else side.flatten()
        if rule == "centered":
            at = 2 * math.pi * (2 * (at + 0.5) / side - 1)
        elif train_grid is not None:
            at = at * train_grid[axis].round() / side
        coords.append(at)
    return coords


def _check_freqs(freqs: Tensor, coords: Tensor) -> None:
    if freqs.element_size() < 4:  # `.to` keeps them in float32, so something has replaced them
        raise ValueError(
            "RoPE's frequencies were cast to 16 bits, which would put its angles off by tenths of a radian. "
            "Under FSDP2, first call fully_shard on each attn.rope, with no mp_policy. "
            "Elsewhere, keep the parameters and buffers in float32, and use autocast."
        )
    if not torch.jit.is_tracing() and coords.shape[-1] != freqs.shape[0]:
        raise ValueError(
            f"This RoPE has {freqs.shape[0]} axes, but the tokens have {coords.shape[-1]}. "
            f"Build it with num_axes={coords.shape[-1]}."
        )


def axial_frequencies(head_dim: int, theta: float, axes: str, num_axes: int = 2) -> Tensor:
    """(num_axes, 1, head_dim / 2) float32 frequencies on the CPU. An axis with n pairs gets theta^(-t / n)."""
    counts = _pairs_per_axis(head_dim, num_axes)
    ladders = [theta ** (-torch.arange(n, dtype=torch.float64, device="cpu") / n) for n in counts]
    freqs = torch.block_diag(*ladders).float()[:, None]
    return freqs if axes == "xy" else torch.cat((freqs[:2].flip(0), freqs[2:]))


def _pairs_per_axis(head_dim: int, num_axes: int) -> list[int]:
    if num_axes not in (1, 2, 3):
        raise ValueError(f"RoPE serves one, two or three axes, not {num_axes}.")
    multiple = 4 if num_axes == 2 else 2
    if head_dim < 2 * num_axes or head_dim % multiple:
        raise ValueError(
            f"{num_axes}D RoPE needs a head width that is a multiple of {multiple} and at least {2 * num_axes}, "
            f"not {head_dim}. Change num_heads."
        )
    share = round(head_dim / 2 / num_axes)
    return [share] * (num_axes - 1) + [head_dim // 2 - share * (num_axes - 1)]


def _fit_freqs(rope: Rope, state: State, prefix: str, *_: object) -> None:
    """Take over learned frequencies. Fixed ones must be the layer's own."""
    freqs = state.get(prefix + "freqs")
    if freqs is None:
        return
    if freqs.shape != rope.freqs.shape:
        raise ValueError(
            f"{prefix}freqs is {tuple(freqs.shape)} in the checkpoint but {tuple(rope.freqs.shape)} here. "
            "Build the model with the checkpoint's rope (axial or mixed), width, num_heads and number of axes."
        )
    if not isinstance(rope.freqs, torch.nn.Parameter) and not freqs.is_meta:
        freqs = _exact_axial(rope, freqs)
    state[prefix + "freqs"] = freqs.to(rope.freqs.dtype)


def _exact_axial(rope: Rope, saved: Tensor) -> Tensor:
    """A checkpoint may have been stored in 16 bits; the exact frequencies then replace the rounded ones."""
    own = rope.initial_freqs()
    roundings = (own.to(dtype).float() for dtype in (torch.float32, torch.float16, torch.bfloat16))
    if not any(torch.allclose(saved.cpu().float(), rounded, rtol=1e-4, atol=1e-6) for rounded in roundings):
        axes = "xy" if saved[0, 0, 0] > 0 else "yx"
        ladder = saved[0][saved[0] > 0]
        theta = float(ladder[-1]) ** (-len(ladder) / max(len(ladder) - 1, 1))
        raise ValueError(
            f"These weights were trained with rope_theta={theta:.5g} and rope_axes={axes!r}, but the model "
            f"has rope_theta={rope.theta:.5g} and rope_axes={rope.axes!r}. Build it with the first pair."
        )
    return own.to(saved.device)
