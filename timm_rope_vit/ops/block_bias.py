"""The bias of one block of queries, and its adjoint, for `blockwise`.

Each class wraps one of `Position`'s terms, for some of the heads. `read` gives a block's bias,
(sequences or 1, heads, queries, keys). Wrapped around zeros, `add` collects gradients, and `total` returns them.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .grid import unravel
from .layout import offset_index
from .position import lines_of_keys


class Block(NamedTuple):
    """Token indices. Slices of queries are the prefix tokens or whole rows, and see every key."""

    queries: slice | Tensor
    keys: slice | Tensor = slice(None)


class TableBias:
    """Laid out so that the bias of a row of queries on all patches is one slice of `runs`."""

    def __init__(self, table: Tensor, grid: list[int], num_prefix: int) -> None:
        self.table, self.num_prefix = table[0].clone(), num_prefix
        self.grid = grid if len(grid) > 1 else [*grid, 1]  # the runs of a single row would be the whole bias
        self.runs: Tensor | None = None

    def read(self, block: Block) -> Tensor:
        if isinstance(block.queries, Tensor):
            return self.table[:, self._index(block)][None]
        size = block.queries.stop - block.queries.start, self.num_prefix + math.prod(self.grid)
        bias = self.table.new_empty(1, len(self.table), *size)
        for part, values in self._parts(bias, block.queries):
            part.copy_(values)
        return bias

    def add(self, block: Block, grad: Tensor) -> None:
        grad = grad if len(grad) == 1 else grad.sum(dim=0, keepdim=True)
        if isinstance(block.queries, Tensor):
            self.table.scatter_add_(
                1, self._index(block).flatten().expand(len(self.table), -1), grad[0].flatten(1).to(self.table)
            )
        else:
            for part, values in self._parts(grad, block.queries):
                values += part[0].sum_to_size(values.shape)

    def total(self) -> Tensor:
        if self.runs is not None:
            flipped = self.runs.new_zeros(len(self.runs), *(2 * side - 1 for side in self.grid))
            for start, run in enumerate(reversed(self.runs.unbind(1))):
                flipped[..., start : start + self.grid[-1]] += run
            self.table[:, 3:] += flipped.flatten(1).flip(1)
        return self.table

    def _index(self, block: Block) -> Tensor:
        queries, keys = (unravel(tokens - self.num_prefix, self.grid)[None] for tokens in block)  # type: ignore[operator, arg-type]
        return offset_index(queries, keys[:, self.num_prefix :], self.grid, self.num_prefix)[0, self.num_prefix :]

    def _parts(self, block: Tensor, queries: slice) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of a block, each with the values that it holds."""
        (*outer, width), (as_query, as_key, both) = self.grid, self.table[:, :3, None, None].unbind(1)
        on_prefix, on_patches = block[..., : self.num_prefix], block[..., self.num_prefix :]
        if queries.start < self.num_prefix:
            yield from ((on_prefix, both), (on_patches, as_query))
            return
        if self.runs is None:  # (heads, query column, key - query along each outer axis, key column)
            flipped = self.table[:, 3:].flip(1).unflatten(1, [2 * side - 1 for side in self.grid])
            self.runs = flipped.unfold(-1, width, 1).movedim(-2, 1).flip(1).contiguous()
        yield on_prefix, as_key
        for row, part in enumerate(on_patches.split(width, dim=2), (queries.start - self.num_prefix) // width):
            run = self.runs
            for axis, (side, at) in enumerate(zip(outer, np.unravel_index(row, outer), strict=True)):
                run = run.narrow(2 + axis, side - 1 - int(at), side)
            yield part.unflatten(3, self.grid), run


class LineBias:
    """Each query's bias on a key is that on the key's row plus that on its column."""

    def __init__(self, lines: Tensor, grid: list[int], num_prefix: int) -> None:
        self.lines, self.grid, self.num_prefix = lines, grid, num_prefix

    def read(self, block: Block) -> Tensor:
        lines = self.lines[:, :, block.queries]
        if isinstance(block.keys, Tensor):
            return lines @ self._lines_of(block.keys, lines.dtype)
        rows, columns = lines.split(self.grid, dim=3)
        bias = (rows[..., None] + columns[..., None, :]).flatten(3)
        return torch.nn.functional.pad(bias, (self.num_prefix, 0)) if self.num_prefix else bias

    def add(self, block: Block, grad: Tensor) -> None:
        if isinstance(block.keys, Tensor):
            self.lines[:, :, block.queries] += grad @ self._lines_of(block.keys, grad.dtype).mT
        else:
            on_patches = grad[..., self.num_prefix :].unflatten(3, self.grid)
            self.lines[:, :, block.queries] += torch.cat((on_patches.sum(dim=4), on_patches.sum(dim=3)), dim=3)

    def total(self) -> Tensor:
        return self.lines

    def _lines_of(self, keys: Tensor, dtype: torch.dtype) -> Tensor:
        coords = unravel(keys[self.num_prefix :] - self.num_prefix, self.grid)[None]
        return lines_of_keys(coords, self.grid, self.num_prefix, dtype)
