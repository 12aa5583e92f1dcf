"""The bias of one chunk of a split call, and its adjoint. Tensors are (sequences, groups, heads, queries, ...)."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...layout.offsets import index_of_numbers
from ..bias import BiasFactors, multiplied_out


class Chunk(NamedTuple):
    groups: slice
    heads: slice
    queries: slice | Tensor = slice(None)

    def place(self) -> tuple[slice | Tensor, ...]:
        return slice(None), self.groups, self.heads, self.queries

    def of(self, x: Tensor) -> Tensor:
        """An axis of length one serves every chunk."""
        return x[tuple(index if size > 1 else slice(None) for index, size in zip(self.place(), x.shape, strict=False))]

    def of_all_queries(self, x: Tensor) -> Tensor:
        """For a tensor whose fourth axis is not the queries."""
        return Chunk(self.groups, self.heads).of(x)


class ChunkBias:
    """`read` gives a chunk's bias. `add` takes its gradient, and `gradient` returns the total of the trained factor."""

    def __init__(
        self,
        factors: BiasFactors,
        dtype: torch.dtype,
        trains: bool,
        query_numbers: Tensor | None = None,
        key_numbers: Tensor | None = None,
    ) -> None:
        self.factors, self.dtype = factors, dtype
        self.query_numbers, self.key_numbers = query_numbers, key_numbers
        trained = factors.row_column_terms if factors.table is None else factors.table
        if trains and trained is not None:  # many chunks add to the total, which 16 bits would lose
            self.total = trained.new_zeros(trained.shape, dtype=torch.promote_types(dtype, torch.float32))

    def read(self, chunk: Chunk) -> Tensor | None:
        table, terms, key_indicators, pairs = self.factors
        factors = BiasFactors(
            None if table is None else chunk.of(table),
            None if terms is None else chunk.of(terms),
            None if key_indicators is None else chunk.of_all_queries(key_indicators),
            None if pairs is None else chunk.of_all_queries(pairs),
        )
        return multiplied_out(factors, None if table is None else self._table_index(chunk, table), self.dtype)

    def add(self, chunk: Chunk, grad: Tensor) -> None:
        table, _, key_indicators, _ = self.factors
        if key_indicators is not None:
            self.total[chunk.place()] = grad @ chunk.of_all_queries(key_indicators).mT.to(grad)
        elif table is not None:
            index = self._table_index(chunk, table)
            grad = grad.sum_to_size(max(len(table), len(index)), *grad.shape[1:])
            total = chunk.of(self.total).flatten(1, 3)  # (sequences, heads, entries)
            values = grad.transpose(1, 2).flatten(2)  # (sequences, heads, pairs)
            index = index.flatten(1)[:, None]
            if len(total) < len(values):  # each sequence has its own index into one table
                values = values.transpose(0, 1).flatten(1)[None]
                index = index.view(1, 1, -1)
            total.scatter_add_(2, index.expand_as(values), values)

    def gradient(self) -> Tensor:
        return self.total

    def _table_index(self, chunk: Chunk, table: Tensor) -> Tensor:
        assert self.query_numbers is not None and self.key_numbers is not None
        return index_of_numbers(chunk.of(self.query_numbers), chunk.of(self.key_numbers), table.shape[-1])


class RowBias(ChunkBias):
    """For chunks that are whole rows of a grid and see all of it. A CPU copies runs faster than it gathers."""

    def __init__(
        self, factors: BiasFactors, dtype: torch.dtype, trains: bool, grid: list[int], num_prefix: int
    ) -> None:
        super().__init__(factors, dtype, trains)
        self.grid, self.num_prefix = grid, num_prefix
        if (table := factors.table) is None:
            return
        height, width = grid
        columns, rows = torch.arange(width), torch.arange(1 - height, height)[:, None]
        centre = (table.shape[-1] + 1) // 2
        # (query column, key row minus query row, key column)
        self.index = centre + columns[:, None, None] - columns - (2 * width - 1) * rows
        runs = table.to(dtype).flatten(0, 3).index_select(1, self.index.flatten())
        self.runs = runs.view(*table.shape[:3], *self.index.shape)
        if trains:
            self.grad_runs = self.total.new_zeros(self.runs.shape)

    def read(self, chunk: Chunk) -> Tensor:
        table, terms, _, pairs = self.factors
        if terms is not None:
            rows, columns = chunk.of(terms).to(self.dtype).split(self.grid, dim=-1)
            bias = (rows[..., None] + columns[..., None, :]).flatten(-2)
            bias = torch.nn.functional.pad(bias, (self.num_prefix, 0)) if self.num_prefix else bias
        else:
            assert table is not None
            runs = self._runs_of(chunk, self.runs)
            height, width = self.grid
            bias = self.runs.new_empty(*runs[0].shape[:3], len(runs) * width, self.num_prefix + height * width)
            bias[..., : self.num_prefix] = chunk.of(table)[..., :1]
            for row, run in zip(self._on_patches(bias).split(width, dim=3), runs, strict=True):
                row.copy_(run)
        return bias if pairs is None else bias + chunk.of(pairs).to(self.dtype)

    def add(self, chunk: Chunk, grad: Tensor) -> None:
        if self.factors.row_column_terms is not None:
            on_patches = self._on_patches(grad)
            self.total[chunk.place()] = torch.cat((on_patches.sum(dim=-1), on_patches.sum(dim=-2)), dim=-1)
            return
        grad = grad.sum_to_size(len(self.total), *grad.shape[1:])
        chunk.of(self.total)[..., 0] += grad[..., : self.num_prefix].sum(dim=(3, 4))[..., None]
        rows = self._on_patches(grad).split(self.grid[1], dim=3)
        for row, run in zip(rows, self._runs_of(chunk, self.grad_runs), strict=True):
            run += row

    def gradient(self) -> Tensor:
        if self.factors.table is not None:
            values = self.grad_runs.flatten(3).flatten(0, 2)
            self.total.flatten(0, 3).scatter_add_(1, self.index.view(1, -1).expand_as(values), values)
        return self.total

    def _on_patches(self, bias: Tensor) -> Tensor:
        return bias[..., self.num_prefix :].unflatten(-1, self.grid)

    def _runs_of(self, chunk: Chunk, runs: Tensor) -> list[Tensor]:
        """For each row of queries, a view that holds its bias on all patches."""
        assert isinstance(chunk.queries, slice)
        height, width = self.grid
        rows = range(height)[chunk.queries.start // width : chunk.queries.stop // width]
        return [runs[:, :, chunk.heads].narrow(4, height - 1 - row, height) for row in rows]
