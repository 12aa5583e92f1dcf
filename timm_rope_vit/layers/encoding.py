"""How attention asks an encoding, and the adapter for one that knows only whole grids, as a registered one does.

Ours are told where the tokens are: a rotation as `rope(grid, coords, extents, num_prefix)`, and a bias as
`rel_bias(grid, extents, coords)`.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.layout import Layout, take_patches
from ..ops.modes import leaf


class Encoding(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        if type(self).forward.__module__.startswith(__package__):  # a subclass's own is written for a grid alone
            self.reads_layout = True  # TorchScript can ask only whether an attribute exists


def foreign_modules(block: Any) -> Iterator[nn.Module]:
    """The parts of a block's registered encodings, which initialise themselves. Each parent follows its children."""
    for encoding in (block.attn.rope, block.attn.rel_bias):
        if encoding is not None and not type(encoding).__module__.startswith(__package__):
            yield from reversed(list(encoding.modules()))


@leaf
def angles_of_tokens(angles: Tensor, layout: Layout) -> Tensor:
    """From (images or 1, places, heads or 1, pairs) on the grid."""
    return F.pad(take_patches(angles, layout), (0, 0, 0, 0, layout.num_prefix, 0))


@leaf
def angles_on_grid(rope: nn.Module, layout: Layout) -> Tensor:
    """(images or 1, places, heads or 1, pairs). In a batch of mixed sizes, `rope` is asked once about each size."""

    def placed(own: tuple[int, ...]) -> Tensor:
        return _pad(rope(own).permute(1, 2, 0).unflatten(2, own), layout.grid, own, 0).flatten(2).permute(2, 0, 1)

    return rope(_grid(rope, layout))[None] if layout.extents is None else _per_image(placed, layout.extents)


@leaf
def table_on_grid(bias: nn.Module, layout: Layout) -> Tensor:
    """A value per offset of the grid. In a batch of mixed sizes, `bias` is asked once about each size."""
    if layout.extents is None:
        return bias(_grid(bias, layout))
    return _per_image(lambda own: _pad(bias(own), layout.grid, own, 1), layout.extents)


def scripted_grid(layout: Layout) -> tuple[int, int]:
    if len(layout.grid) != 2 or layout.extents is not None:
        raise ValueError("Under TorchScript, an encoding of your own serves one grid of two axes. Use torch.compile.")
    return layout.grid[0], layout.grid[1]


def _grid(encoding: nn.Module, layout: Layout) -> tuple[int, ...]:
    if not layout.grid:
        raise ValueError(f"{type(encoding).__name__} needs a grid, so it cannot serve coords=. Pass grid= instead.")
    return tuple(layout.grid)


def _per_image(ask: Callable[[tuple[int, ...]], Tensor], extents: Tensor) -> Tensor:
    sizes = [tuple(own) for own in extents.tolist()]
    answers = {own: ask(own) for own in dict.fromkeys(sizes)}
    return torch.stack([answers[own] for own in sizes])


def _pad(values: Tensor, grid: list[int], own: tuple[int, ...], in_front: int) -> Tensor:
    """Pad the last axes by what `own` lacks of `grid`: behind, and if `in_front` is 1, there too."""
    lacking = [side - mine for side, mine in zip(grid, own, strict=True)]
    return F.pad(values, [amount for n in reversed(lacking) for amount in (in_front * n, n)])
