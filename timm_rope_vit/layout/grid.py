"""Row-major indices and coordinates, on a grid with any number of axes.

In a batch of mixed sizes the grid holds them all, and `grid_sizes`, (batch, axes), are each image's own sides.
"""

import torch
from torch import Tensor

from ..system.modes import leaf


def volume(grid: list[int]) -> int:
    count = 1
    for side in grid:  # TorchScript has no math.prod
        count = count * side
    return count


def unravel(index: Tensor, grid: list[int]) -> Tensor:
    """(...) indices -> (..., axes) coordinates."""
    coords: list[Tensor] = []
    for side in grid[:0:-1]:
        outer = index // side
        coords.insert(0, index - outer * side)  # the ONNX exporter has no remainder by a dynamic size
        index = outer
    return torch.stack([index] + coords, dim=-1)


def ravel(coords: Tensor, grid: list[int]) -> Tensor:
    """(..., axes) coordinates -> (...) indices."""
    index = coords[..., 0]
    for axis in range(1, len(grid)):
        index = index * grid[axis] + coords[..., axis]
    return index


def grid_coords(grid: list[int], device: torch.device) -> Tensor:
    """The coordinates of every place, (places, axes)."""
    steps = torch.arange(sum(grid), device=device)  # one launch for all axes
    along = [_along(steps[:side], axis, len(grid)).expand(grid) for axis, side in enumerate(grid)]
    return torch.stack(along, dim=-1).flatten(0, -2)


def grid_offsets(grid: list[int], device: torch.device) -> Tensor:
    """Every offset between two places, (entries, axes), in the order of a bias table."""
    coords = grid_coords([2 * side - 1 for side in grid], device)
    return coords - coords[-1] // 2


def image_side(grid: list[int], grid_sizes: Tensor | None, axis: int, device: torch.device) -> Tensor:
    """Each image's side along an axis, (batch or 1, 1, 1)."""
    if grid_sizes is None:
        if torch.jit.is_tracing():  # which would freeze a fill value
            return torch.ones([1, 1, 1], dtype=torch.long, device=device) * grid[axis]
        return torch.full([1, 1, 1], grid[axis], dtype=torch.long, device=device)
    return grid_sizes[:, axis, None, None]


def image_sides(grid: list[int], grid_sizes: Tensor | None, device: torch.device) -> Tensor:
    """(batch or 1, 1, axes)."""
    if grid_sizes is not None:
        return grid_sizes[:, None]
    return torch.cat([image_side(grid, grid_sizes, axis, device) for axis in range(len(grid))], dim=2)


def inside(grid: list[int], grid_sizes: Tensor) -> Tensor:
    """(batch, *grid), true within each image."""
    within = torch.ones([1], dtype=torch.bool, device=grid_sizes.device)
    for axis, side in enumerate(grid):
        at = _along(torch.arange(side, device=grid_sizes.device), axis, len(grid))
        within = within & (at < _along(grid_sizes[:, axis], 0, 1 + len(grid)))
    return within


@leaf
def zero_outside(x: Tensor, grid_sizes: Tensor | None, channel_dim: int) -> Tensor:
    """A batch of maps, with zeros outside each image, whatever was there."""
    if grid_sizes is None:
        return x
    return torch.where(inside(list(x.movedim(channel_dim, 1).shape[2:]), grid_sizes).unsqueeze(channel_dim), x, 0)


def _along(values: Tensor, axis: int, axes: int) -> Tensor:
    return values.view([1] * axis + [values.shape[0]] + [1] * (axes - 1 - axis))
