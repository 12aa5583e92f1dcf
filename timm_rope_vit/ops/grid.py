"""Row-major indices and coordinates, on a grid with any number of axes."""

import torch
from torch import Tensor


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
    return unravel(torch.arange(volume(grid), device=device), grid)
