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


def offset_index(coords: Tensor, grid: list[int], num_prefix: int) -> Tensor:
    """Where each pair of tokens finds its bias, (batch or 1, tokens, tokens).

    It indexes three values for prefix tokens (as query, as key, among themselves), followed by the
    flattened table of offsets, query minus key.
    """
    table = [2 * side - 1 for side in grid]
    place = ravel(coords, table)
    index = (place + (3 + volume(table) // 2))[:, :, None] - place[:, None, :]
    if num_prefix == 0:
        return index
    index = torch.nn.functional.pad(index, (num_prefix, 0), value=1.0)
    prefix_row = 2 * (torch.arange(index.shape[2], device=index.device) < num_prefix).long()
    return torch.cat((prefix_row.expand(index.shape[0], num_prefix, -1), index), dim=1)
