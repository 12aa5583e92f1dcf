"""A learned relative position bias. It maps a grid to one value per offset; `Attention` lays them out."""

import torch
from torch import Tensor, nn

from ..ops.resample import resample_table
from ..own_format import fit_table
from .checks import Device, Size, as_size

torch.fx.wrap(resample_table)


class RelativeBias(nn.Module):
    """One learned value per head and per offset (dy, dx) between a query and a key.

    Any other grid is served by stretching the table: an offset keeps its meaning as a fraction of
    the side. A checkpoint's table is stretched the same way when it loads. Keep the parameters out
    of weight decay.

    Args:
        num_heads: Attention heads.
        grid: The (height, width) whose offsets the table holds.
        prefix: Also learn three values per head for prefix tokens: as query, as key, and among
            themselves. Without them prefix tokens get no bias.
    """

    def __init__(
        self, num_heads: int, grid: Size, prefix: bool = False, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.grid = height, width = as_size("grid", grid)
        self.table = nn.Parameter(torch.empty(num_heads, 2 * height - 1, 2 * width - 1, device=device, dtype=dtype))
        self.prefix = nn.Parameter(torch.empty(num_heads, 3, device=device, dtype=dtype)) if prefix else None
        self.register_load_state_dict_pre_hook(fit_table)
        self.reset_parameters()

    def forward(self, grid: tuple[int, int]) -> Tensor:
        """(heads, 2 height - 1, 2 width - 1), with offset (0, 0) in the middle."""
        return resample_table(self.table, [grid[0], grid[1]])

    def reset_parameters(self) -> None:
        nn.init.normal_(self.table, std=0.02)
        if self.prefix is not None:
            nn.init.zeros_(self.prefix)

    def set_grid(self, grid: tuple[int, int]) -> None:
        """Store the table at another grid. This makes a new parameter, so do it before the optimizer."""
        if grid != self.grid:
            table = resample_table(self.table.detach(), list(grid)).contiguous()
            self.table = nn.Parameter(table, self.table.requires_grad)
            self.grid = grid

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, grid={self.grid}, prefix={self.prefix is not None}"
