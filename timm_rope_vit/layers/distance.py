"""A bias that needs no training: the further apart two tokens are, the less they attend."""

import torch
from torch import Tensor

from ..layout.grid import grid_offsets, image_sides
from ..layout.layout import Layout
from ..system.modes import leaf
from .bias import as_tables
from .checks import Device, Size, as_size, axes_of
from .coordinates import CoordinateEncoding, at_least_float32, check_has_grid


class DistanceBias(CoordinateEncoding):
    """ALiBi on any number of axes: each head lowers a logit by the Euclidean distance times its slope.

    The slopes fall from 1 to 1/8 in equal ratios. Prefix tokens get no bias.

    Args:
        num_heads: Attention heads.
        coords: `"index"` measures in patches, or in the units of free coordinates. The other rules of
            `AxialRope` measure in patches of the training grid.
        grid: The training grid, which is saved with the weights.
    """

    slopes: Tensor

    def __init__(
        self,
        num_heads: int,
        coords: str = "index",
        grid: Size | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        train_grid = None if grid is None else as_size("grid", grid, axes_of(grid))
        super().__init__("rescaled" if coords == "centered" else coords, train_grid, device)
        self.num_heads = num_heads
        self.register_buffer("slopes", torch.empty(num_heads, device=device, dtype=at_least_float32(dtype)))
        self.reset_parameters()

    def forward(self, grid: list[int], layout: Layout | None = None) -> Tensor:
        """A table, as `RelativeBias` gives. On free coordinates, (batch or 1, heads, patches, patches)."""
        return _bias(self.slopes, grid, layout, self.coords, self.train_grid)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.slopes.copy_(2 ** -torch.linspace(0, 3, self.num_heads, device="cpu"))

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, coords={self.coords}"


@leaf
def _bias(slopes: Tensor, grid: list[int], layout: Layout | None, rule: str, trained: Tensor | None) -> Tensor:
    if rule != "index":
        check_has_grid(rule, grid)
    if len(grid) == 0 and layout is not None:
        coords = layout.patch_coords()
        differences = (coords[:, :, None] - coords[:, None]).to(slopes.dtype)
        return -slopes[:, None, None] * torch.linalg.vector_norm(differences, dim=3)[:, None]
    grid_sizes = None if layout is None else layout.grid_sizes
    offsets = grid_offsets(grid, slopes.device).to(slopes.dtype)[None]  # (1, entries, axes)
    if rule != "index" and trained is not None:
        offsets = offsets * trained.round() / image_sides(grid, grid_sizes, slopes.device)
    return as_tables(-slopes[:, None] * torch.linalg.vector_norm(offsets, dim=2)[:, None], grid, grid_sizes)
