"""How attention asks an encoding.

Every encoding maps a grid to values: `encoding(grid)`. Ours also take the layout, `encoding(grid, layout)`, and then
answer for its tokens and for each image's own grid. The functions here do that for a user's encoding.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layout.layout import Layout
from ..system.modes import leaf


class Encoding(nn.Module):
    """One of ours."""

    def __init__(self) -> None:
        super().__init__()
        self.reads_layout = True  # TorchScript cannot ask for a module's class, only whether it has an attribute


@leaf
def angles_of_tokens(angles: Tensor, layout: Layout) -> Tensor:
    """From (images or 1, places, heads or 1, pairs) on the grid."""
    return F.pad(layout.take_patches(angles), (0, 0, 0, 0, layout.num_prefix, 0))


@leaf
def angles_on_grid(rope: nn.Module, layout: Layout) -> Tensor:
    """(images or 1, places, heads or 1, pairs). In a batch of mixed sizes, `rope` is asked once about each size."""
    if layout.grid_sizes is None:
        return rope(_whole_grid(rope, layout))[None]

    def in_the_corner(grid: tuple[int, ...]) -> Tensor:
        angles = rope(grid).permute(1, 2, 0).unflatten(2, grid)  # (heads or 1, pairs, *grid)
        return _pad(angles, grid, layout.grid, centred=False).flatten(2).permute(2, 0, 1)

    return _per_image(in_the_corner, layout.grid_sizes)


@leaf
def table_on_grid(bias: nn.Module, layout: Layout) -> Tensor:
    """A value per offset of the grid. In a batch of mixed sizes, `bias` is asked once about each size."""
    if layout.grid_sizes is None:
        return bias(_whole_grid(bias, layout))
    return _per_image(lambda grid: _pad(bias(grid), grid, layout.grid, centred=True), layout.grid_sizes)


def scripted_grid(layout: Layout) -> tuple[int, int]:
    if len(layout.grid) != 2 or layout.grid_sizes is not None:
        raise ValueError("Under TorchScript, an encoding of your own serves one grid of two axes. Use torch.compile.")
    return layout.grid[0], layout.grid[1]


def _whole_grid(encoding: nn.Module, layout: Layout) -> tuple[int, ...]:
    if not layout.grid:
        raise ValueError(f"{type(encoding).__name__} needs a grid, so it cannot serve coords=. Pass grid= instead.")
    return tuple(layout.grid)


def _per_image(ask: Callable[[tuple[int, ...]], Tensor], grid_sizes: Tensor) -> Tensor:
    grids = [tuple(sides) for sides in grid_sizes.tolist()]
    answers = {grid: ask(grid) for grid in dict.fromkeys(grids)}
    return torch.stack([answers[grid] for grid in grids])


def _pad(values: Tensor, grid: tuple[int, ...], larger: list[int], centred: bool) -> Tensor:
    """Pad the last axes by what `grid` lacks of `larger`: behind, and if `centred`, in front too."""
    padding: list[int] = []
    for side, larger_side in zip(grid, larger, strict=True):
        lacking = larger_side - side
        padding = [lacking if centred else 0, lacking] + padding
    return F.pad(values, padding)
