"""Relative position biases. Each maps a grid to what it knows of the offsets; `Attention` lays that out.

Given `extents`, each image's own grid in a batch of mixed sizes, each gives one result per image.
"""

import math

import torch
from timm.layers import Mlp
from torch import Tensor, nn

from ..ops.grid import grid_offsets, own_sides
from ..ops.position import as_tables
from ..ops.resample import resample_offsets, resample_table
from ..own_format import fit_offsets, fit_table
from .checks import Device, Size, as_size, axes_of, check_choice

torch.fx.wrap(as_tables)
torch.fx.wrap(resample_offsets)
torch.fx.wrap(resample_table)


class RelativeBias(nn.Module):
    """One learned value per head and per offset between a query and a key.

    Any other grid is served by stretching the table: an offset keeps its meaning as a fraction of
    the side. A checkpoint's table is stretched the same way when it loads. Keep the parameters out
    of weight decay.

    Args:
        num_heads: Attention heads.
        grid: The sides, such as (height, width), whose offsets the table holds.
        prefix: Also learn three values per head for prefix tokens: as query, as key, and among
            themselves. Without them prefix tokens get no bias.
    """

    def __init__(
        self, num_heads: int, grid: Size, prefix: bool = False, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.grid = as_size("grid", grid, axes_of(grid))
        offsets = [2 * side - 1 for side in self.grid]
        self.table = nn.Parameter(torch.empty(num_heads, *offsets, device=device, dtype=dtype))
        self.prefix = nn.Parameter(torch.empty(num_heads, 3, device=device, dtype=dtype)) if prefix else None
        self.register_load_state_dict_pre_hook(fit_table)
        self.reset_parameters()
        if type(self).forward is RelativeBias.forward:  # a subclass's own is written for a grid alone
            self.takes_extents = True

    def forward(self, grid: list[int], extents: Tensor | None = None) -> Tensor:
        """(heads, 2 height - 1, 2 width - 1), with offset (0, 0) in the middle."""
        return resample_table(self.table, _checked(grid, len(self.grid), "A bias table"), extents)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.table, std=0.02)
        if self.prefix is not None:
            nn.init.zeros_(self.prefix)

    def set_grid(self, grid: tuple[int, ...]) -> None:
        """Store the table at another grid. This makes a new parameter, so do it before the optimizer."""
        if grid != self.grid:
            table = resample_table(self.table.detach(), list(grid)).contiguous()
            self.table = nn.Parameter(table, self.table.requires_grad)
            self.grid = grid

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, grid={self.grid}, prefix={self.prefix is not None}"


class MlpBias(nn.Module):
    """A small MLP of the offset's logarithm, which serves any grid. Prefix tokens get no bias.

    Args:
        num_heads: Attention heads.
        hidden_dim: The MLP's width.
        mode: `"cr"` is timm's RelPos ViT, which counts offsets in patches. `"swin"` is SwinV2, which
            counts them in fractions of the grid, and squashes the bias to between 0 and 16.
        pretrained_grid: The grid that `"swin"` takes fractions of, in place of each call's.
        num_axes: The sides of a grid.
    """

    def __init__(
        self,
        num_heads: int,
        hidden_dim: int,
        mode: str,
        pretrained_grid: tuple[int, ...] | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        num_axes: int = 2,
    ) -> None:
        super().__init__()
        check_choice("rel_bias_mode", mode, ("cr", "swin"))
        self.num_heads, self.is_swin, self.pretrained_grid = num_heads, mode == "swin", pretrained_grid
        bias, drop = (True, not self.is_swin), (0.0 if self.is_swin else 0.125, 0.0)
        self.mlp = Mlp(num_axes, hidden_dim, num_heads, nn.ReLU, bias=bias, drop=drop, device=device, dtype=dtype)
        self.num_axes, self.takes_extents = num_axes, True

    def forward(self, grid: list[int], extents: Tensor | None = None) -> Tensor:
        """(heads, 2 height - 1, 2 width - 1), with offset (0, 0) in the middle."""
        grid = _checked(grid, self.num_axes, "An MLP bias")
        if self.pretrained_grid is None:
            offsets = _log_offsets(grid, grid, extents, self.is_swin, self.mlp.fc1.weight)
        else:
            offsets = _log_offsets(grid, list(self.pretrained_grid), None, self.is_swin, self.mlp.fc1.weight)
        values = self.mlp(offsets).transpose(1, 2)
        return as_tables(16 * values.sigmoid() if self.is_swin else values, grid, extents)


@torch.fx.wrap
def _log_offsets(grid: list[int], unit: list[int], extents: Tensor | None, is_swin: bool, like: Tensor) -> Tensor:
    """The MLP's input, (batch or 1, entries, axes)."""
    offsets = grid_offsets(grid, like.device).to(torch.promote_types(like.dtype, torch.float32))[None]
    if is_swin:
        offsets = 8 * offsets / (own_sides(unit, extents, like.device) - 1).clamp(min=1)
    return (offsets.sign() * offsets.abs().log1p() / (math.log(8) if is_swin else 1.0)).to(like.dtype)


class DecomposedBias(nn.Module):
    """SAM's term, q . rows[dy] + q . columns[dx], whose tables all heads share. They stretch to any grid."""

    def __init__(self, head_dim: int, grid: Size, device: Device = None, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.reads_queries = True
        if axes_of(grid) != 2:
            raise ValueError('rel_bias="decomposed" serves two axes. For three, use "table", "mlp" or "alibi".')
        self.grid = height, width = as_size("grid", grid)
        self.rows = nn.Parameter(torch.zeros(2 * height - 1, head_dim, device=device, dtype=dtype))
        self.columns = nn.Parameter(torch.zeros(2 * width - 1, head_dim, device=device, dtype=dtype))
        self.register_load_state_dict_pre_hook(fit_offsets)

    def forward(self, grid: list[int], extents: Tensor | None = None) -> Tensor:
        """One vector for each dy, and then for each dx: (2 height - 1 + 2 width - 1, head_dim)."""
        grid = _checked(grid, 2, "SAM's term")
        rows, columns = resample_offsets(self.rows, grid, 0, extents), resample_offsets(self.columns, grid, 1, extents)
        return torch.cat((rows, columns), dim=-2)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.rows)
        nn.init.zeros_(self.columns)

    def set_grid(self, grid: tuple[int, int]) -> None:
        """Store the tables at another grid. This makes new parameters, so do it before the optimizer."""
        if grid != self.grid:
            self.rows, self.columns = (
                nn.Parameter(resample_offsets(vectors.detach(), list(grid), axis).contiguous(), vectors.requires_grad)
                for axis, vectors in enumerate((self.rows, self.columns))
            )
            self.grid = grid


@torch.fx.wrap
def _checked(grid: list[int], axes: int, name: str) -> list[int]:
    if len(grid) == 0:
        raise ValueError(f"{name} needs a grid, so it cannot serve coords=. Use RoPE or the distance bias.")
    if len(grid) != axes:
        raise ValueError(f"{name} that was built for {axes} axes cannot serve the grid {grid}.")
    return list(grid)
