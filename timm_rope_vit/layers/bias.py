"""Relative position biases. Each maps a grid to what it knows of the offsets; `Attention` lays that out.

Given the layout of a batch of mixed sizes, each gives one result per image.
"""

import math

import torch
from timm.layers import Mlp
from torch import Tensor, nn

from ..layout.grid import grid_offsets, image_sides
from ..layout.layout import Layout
from ..ops.resample import resample_offsets, resample_table
from ..system.modes import leaf
from .checks import Device, Size, as_size, axes_of, check_choice
from .encoding import Encoding
from .saved_sizes import State, fit_train_grid, size_buffer


class RelativeBias(Encoding):
    """One learned value per head and per offset between a query and a key.

    It serves any other grid, and a checkpoint's table is fitted in the same way when it loads. Keep the
    parameters out of weight decay.

    Args:
        num_heads: Attention heads.
        grid: The sides, such as (height, width), whose offsets the table holds.
        prefix: Also learn three values per head for prefix tokens: as query, as key, and among
            themselves. Without them prefix tokens get no bias.
        coords: `"rescaled"` stretches the table, so an offset keeps its meaning as a fraction of the side.
            `"index"` crops it, or continues it from its edge.
    """

    def __init__(
        self,
        num_heads: int,
        grid: Size,
        prefix: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        coords: str = "rescaled",
    ) -> None:
        super().__init__()
        check_choice("coords", coords, ("rescaled", "index"))
        self.num_heads, self.keeps_scale = num_heads, coords == "index"
        self.grid = as_size("grid", grid, axes_of(grid))
        offsets = [2 * side - 1 for side in self.grid]
        self.table = nn.Parameter(torch.empty(num_heads, *offsets, device=device, dtype=dtype))
        self.prefix = nn.Parameter(torch.empty(num_heads, 3, device=device, dtype=dtype)) if prefix else None
        self.register_load_state_dict_pre_hook(_fit_table)
        self.reset_parameters()

    def forward(self, grid: list[int], layout: Layout | None = None) -> Tensor:
        """(heads, 2 height - 1, 2 width - 1), with offset (0, 0) in the middle."""
        grid = _checked_grid(grid, len(self.grid), "A bias table")
        grid_sizes = None if layout is None else layout.grid_sizes
        return resample_table(self.table, grid, grid_sizes, self.keeps_scale)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.table, std=0.02)
        if self.prefix is not None:
            nn.init.zeros_(self.prefix)

    def set_grid(self, grid: tuple[int, ...]) -> None:
        """Store the table at another grid. This makes a new parameter, so do it before the optimizer."""
        if grid != self.grid:
            table = resample_table(self.table.detach(), list(grid), None, self.keeps_scale).contiguous()
            self.table = nn.Parameter(table, self.table.requires_grad)
            self.grid = grid

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, grid={self.grid}, prefix={self.prefix is not None}"


class MlpBias(Encoding):
    """A small MLP of the offset's logarithm, which serves any grid. Prefix tokens get no bias.

    Args:
        num_heads: Attention heads.
        hidden_dim: The MLP's width.
        mode: `"cr"` is timm's RelPos ViT, which counts offsets in patches. `"swin"` is SwinV2, which
            counts them in fractions of the grid, and squashes the bias to between 0 and 16.
        pretrained_grid: The grid that `"swin"` takes fractions of, in place of each call's.
        num_axes: The sides of a grid.
        train_grid: Turns the mode's rule into the other: patches into fractions of this grid, or the reverse.
    """

    train_grid: Tensor | None

    def __init__(
        self,
        num_heads: int,
        hidden_dim: int,
        mode: str,
        pretrained_grid: tuple[int, ...] | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        num_axes: int = 2,
        train_grid: tuple[int, ...] | None = None,
    ) -> None:
        super().__init__()
        check_choice("rel_bias_mode", mode, ("cr", "swin"))
        self.num_heads, self.num_axes, self.is_swin = num_heads, num_axes, mode == "swin"
        self.pretrained_grid, self.initial_grid = pretrained_grid, train_grid
        bias = (True, not self.is_swin)  # of each of the two layers, as the dropout is
        drop = (0.0 if self.is_swin else 0.125, 0.0)
        self.mlp = Mlp(num_axes, hidden_dim, num_heads, nn.ReLU, bias=bias, drop=drop, device=device, dtype=dtype)
        self.register_buffer("train_grid", size_buffer(train_grid, device) if train_grid else None)
        self.register_load_state_dict_pre_hook(fit_train_grid)

    def forward(self, grid: list[int], layout: Layout | None = None) -> Tensor:
        """(heads, 2 height - 1, 2 width - 1), with offset (0, 0) in the middle."""
        grid = _checked_grid(grid, self.num_axes, "An MLP bias")
        grid_sizes = None if layout is None else layout.grid_sizes
        unit = None if self.pretrained_grid is None else list(self.pretrained_grid)
        offsets = _log_offsets(grid, grid_sizes, unit, self.train_grid, self.is_swin, self.mlp.fc1.weight)
        values = self.mlp(offsets).transpose(1, 2)
        return as_tables(16 * values.sigmoid() if self.is_swin else values, grid, grid_sizes)

    def reset_parameters(self) -> None:
        if self.initial_grid is not None and self.train_grid is not None:
            self.train_grid = size_buffer(self.initial_grid, self.train_grid.device)


@leaf
def _log_offsets(
    grid: list[int],
    grid_sizes: Tensor | None,
    unit: list[int] | None,
    trained: Tensor | None,
    is_swin: bool,
    like: Tensor,
) -> Tensor:
    """The MLP's input, (batch or 1, entries, axes)."""
    offsets = grid_offsets(grid, like.device).to(torch.promote_types(like.dtype, torch.float32))[None]
    if trained is not None and (unit is not None or not is_swin):
        offsets = offsets * trained.round() / image_sides(grid, grid_sizes, like.device)
    if is_swin:
        if unit is not None:
            sides = image_sides(unit, None, like.device)
        else:
            sides = image_sides(grid, grid_sizes, like.device) if trained is None else trained.round()
        offsets = 8 * offsets / (sides - 1).clamp(min=1)
    log_of_base = math.log(8) if is_swin else 1.0
    return (offsets.sign() * offsets.abs().log1p() / log_of_base).to(like.dtype)


class DecomposedBias(Encoding):
    """SAM's term, q . rows[dy] + q . columns[dx], whose tables all heads share. They serve any grid."""

    def __init__(
        self,
        head_dim: int,
        grid: Size,
        device: Device = None,
        dtype: torch.dtype | None = None,
        coords: str = "rescaled",
    ) -> None:
        super().__init__()
        self.head_dim, self.keeps_scale = head_dim, coords == "index"
        self.reads_queries = True
        if axes_of(grid) != 2:
            raise ValueError('rel_bias="decomposed" serves two axes. For three, use "table", "mlp" or "alibi".')
        self.grid = height, width = as_size("grid", grid)
        self.rows = nn.Parameter(torch.zeros(2 * height - 1, head_dim, device=device, dtype=dtype))
        self.columns = nn.Parameter(torch.zeros(2 * width - 1, head_dim, device=device, dtype=dtype))
        self.register_load_state_dict_pre_hook(_fit_offsets)

    def forward(self, grid: list[int], layout: Layout | None = None) -> Tensor:
        """One vector for each dy, and then for each dx: (2 height - 1 + 2 width - 1, head_dim)."""
        grid = _checked_grid(grid, 2, "SAM's term")
        grid_sizes = None if layout is None else layout.grid_sizes
        rows = resample_offsets(self.rows, grid, 0, grid_sizes, self.keeps_scale)
        columns = resample_offsets(self.columns, grid, 1, grid_sizes, self.keeps_scale)
        return torch.cat((rows, columns), dim=-2)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.rows)
        nn.init.zeros_(self.columns)

    def set_grid(self, grid: tuple[int, int]) -> None:
        """Store the tables at another grid. This makes new parameters, so do it before the optimizer."""
        if grid != self.grid:
            rows, columns = self.forward(list(grid)).detach().split([2 * side - 1 for side in grid])
            self.rows = nn.Parameter(rows.clone(), self.rows.requires_grad)
            self.columns = nn.Parameter(columns.clone(), self.columns.requires_grad)
            self.grid = grid


@leaf
def as_tables(values: Tensor, grid: list[int], grid_sizes: Tensor | None) -> Tensor:
    """(batch or 1, heads, entries) as a bias layer returns them: one table, or with `grid_sizes`, one per image."""
    tables = values.unflatten(2, [2 * side - 1 for side in grid])
    return tables[0] if grid_sizes is None else tables.expand([grid_sizes.shape[0]] + [-1] * (1 + len(grid)))


@leaf
def _checked_grid(grid: list[int], axes: int, name: str) -> list[int]:
    if len(grid) == 0:
        raise ValueError(f"{name} needs a grid, so it cannot serve coords=. Use RoPE or the distance bias.")
    if len(grid) != axes:
        raise ValueError(f"{name} that was built for {axes} axes cannot serve the grid {grid}.")
    return list(grid)


def _fit_table(bias: RelativeBias, state: State, prefix: str, *_: object) -> None:
    """Fit a bias table to the layer's grid."""
    saved = state.get(prefix + "table")
    if saved is not None and saved.ndim == bias.table.ndim:
        state[prefix + "table"] = resample_table(saved, list(bias.grid), None, bias.keeps_scale)


def _fit_offsets(bias: DecomposedBias, state: State, prefix: str, *_: object) -> None:
    """Fit SAM's two tables to the layer's grid."""
    for axis, name in enumerate(("rows", "columns")):
        if prefix + name in state:
            state[prefix + name] = resample_offsets(state[prefix + name], list(bias.grid), axis, None, bias.keeps_scale)
