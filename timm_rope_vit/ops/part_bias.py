"""The bias of one part of a split call, and its adjoint. Tensors are (sequences, groups, heads, queries, ...)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .bias import Bias, multiplied_out
from .offsets import entries_of


class Part(NamedTuple):
    groups: slice
    heads: slice
    queries: slice | Tensor = slice(None)

    def place(self) -> tuple[Any, ...]:
        return slice(None), self.groups, self.heads, self.queries

    def of(self, x: Tensor) -> Tensor:
        """An axis of length one serves every part."""
        return x[tuple(index if size > 1 else slice(None) for index, size in zip(self.place(), x.shape, strict=False))]


class PartBias:
    """`read` gives a part's bias. `add` takes its gradient, and `gradient` returns the table's or the lines' total."""

    def __init__(self, bias: Bias, numbers: tuple[Tensor, Tensor], dtype: torch.dtype, trains: bool) -> None:
        self.bias, self.numbers, self.dtype = bias, numbers, dtype
        term = bias.lines if bias.table is None else bias.table
        wide = torch.promote_types(dtype, torch.float32)  # many parts add to each total, which 16 bits would lose
        self.total: Any = term.new_zeros(term.shape, dtype=wide) if trains and term is not None else None

    def read(self, part: Part) -> Tensor | None:
        table, lines, key_lines, pairs = self.bias
        cut = [x if x is None else part.of(x) for x in (table, lines)]
        cut += [x if x is None else Part(part.groups, part.heads).of(x) for x in (key_lines, pairs)]
        return multiplied_out(Bias(*cut), None if table is None else self._entries(part, table), self.dtype)

    def add(self, part: Part, grad: Tensor) -> None:
        table, _, key_lines, _ = self.bias
        if key_lines is not None:
            self.total[part.place()] = grad @ Part(part.groups, part.heads).of(key_lines).mT.to(grad)
        elif table is not None:
            entries = self._entries(part, table)
            grad = grad.sum_to_size(max(len(table), len(entries)), *grad.shape[1:])
            total, index = part.of(self.total).flatten(1, 3), entries.flatten(1)[:, None]
            values = grad.transpose(1, 2).flatten(2)
            if len(total) < len(values):  # each sequence has its own entries in one table
                values, index = values.transpose(0, 1).flatten(1)[None], index.view(1, 1, -1)
            total.scatter_add_(2, index.expand_as(values), values)

    def gradient(self) -> Tensor:
        return self.total

    def _entries(self, part: Part, table: Tensor) -> Tensor:
        queries, keys = self.numbers
        return entries_of(part.of(queries), part.of(keys), table.shape[-1])


class RowBias(PartBias):
    """For parts that are whole rows of a grid and see all of it. A CPU copies runs of values faster than it gathers."""

    def __init__(self, grid: list[int], num_prefix: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.grid, self.num_prefix = grid, num_prefix
        if (table := self.bias.table) is not None:
            height, width = grid
            columns, rows = torch.arange(width), torch.arange(1 - height, height)[:, None]
            # (query column, key row minus query row, key column)
            self.index = (table.shape[-1] + 1) // 2 + columns[:, None, None] - columns - (2 * width - 1) * rows
            runs = table.to(self.dtype).flatten(0, 3).index_select(1, self.index.flatten())
            self.runs = runs.view(*table.shape[:3], *self.index.shape)
            self.grad_runs: Any = None if self.total is None else self.total.new_zeros(self.runs.shape)

    def read(self, part: Part) -> Tensor:
        table, lines, _, pairs = self.bias
        if lines is not None:
            rows, columns = part.of(lines).to(self.dtype).split(self.grid, dim=-1)
            bias = (rows[..., None] + columns[..., None, :]).flatten(-2)
            bias = torch.nn.functional.pad(bias, (self.num_prefix, 0)) if self.num_prefix else bias
        else:
            assert table is not None
            runs = self._runs_of(part, self.runs)
            height, width = self.grid
            bias = self.runs.new_empty(*runs[0].shape[:3], len(runs) * width, self.num_prefix + height * width)
            bias[..., : self.num_prefix] = part.of(table)[..., :1]
            for row, run in zip(self._on_patches(bias).split(width, dim=3), runs, strict=True):
                row.copy_(run)
        return bias if pairs is None else bias + part.of(pairs).to(self.dtype)

    def add(self, part: Part, grad: Tensor) -> None:
        if self.bias.lines is not None:
            on_patches = self._on_patches(grad)
            self.total[part.place()] = torch.cat((on_patches.sum(dim=-1), on_patches.sum(dim=-2)), dim=-1)
            return
        grad = grad.sum_to_size(len(self.total), *grad.shape[1:])
        part.of(self.total)[..., 0] += grad[..., : self.num_prefix].sum(dim=(3, 4))[..., None]
        rows = self._on_patches(grad).split(self.grid[1], dim=3)
        for row, run in zip(rows, self._runs_of(part, self.grad_runs), strict=True):
            run += row

    def gradient(self) -> Tensor:
        if self.bias.table is not None:
            values = self.grad_runs.flatten(3).flatten(0, 2)
            self.total.flatten(0, 3).scatter_add_(1, self.index.view(1, -1).expand_as(values), values)
        return self.total

    def _on_patches(self, bias: Tensor) -> Tensor:
        return bias[..., self.num_prefix :].unflatten(-1, self.grid)

    def _runs_of(self, part: Part, runs: Tensor) -> list[Tensor]:
        """For each row of queries, a view that holds its bias on all patches."""
        assert isinstance(part.queries, slice)
        height, width = self.grid
        rows = range(height)[part.queries.start // width : part.queries.stop // width]
        return [runs[:, :, part.heads].narrow(4, height - 1 - row, height) for row in rows]
