"""Find the table in a file: its delimiter or sheet, its headings, and the column that names the images."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from .image_index import ImageIndex, has_image_suffix
from .options import Log, SourceOptions
from .sheets import Cells, UnreadableTableError, is_workbook, readings_of, visible_sheets
from .split_names import split_mentioned

_SAMPLE_ROWS = 2000  # enough to tell the delimiter and the columns


class UnrelatedTableError(UnreadableTableError):
    """The table has none of the images' names."""


@dataclass(frozen=True, eq=False)
class Table:
    file: Path
    sheet: str  # empty for a text
    headings: Cells  # a column without a heading of its own goes by its number
    rows: list[Cells]
    file_column: int
    images: list[list[Path]]  # for each row, those that it may mean

    @property
    def name(self) -> str:
        """The one that may speak of a split."""
        return self.sheet if split_mentioned(self.sheet) else self.file.name

    def __str__(self) -> str:
        return f"{self.file} (sheet {self.sheet!r})" if self.sheet else str(self.file)

    def values(self, column: int) -> list[str]:
        """Those in the rows that name an image."""
        return [row[column] for row, images in zip(self.rows, self.images, strict=True) if images]

    def find(self, name: str) -> int | None:
        return _find(self.headings, name)

    def column_named(self, name: str, argument: str) -> int:
        if (column := self.find(name)) is None:
            choices = self.choices(range(len(self.headings)))
            raise ValueError(f"{argument}={name!r} is not one column of {self}. Choose from {choices}.")
        return column

    def choices(self, columns: Iterable[int]) -> str:
        return _choices(self.headings, columns)


def read_tables(
    file: Path, index: ImageIndex, file_column: str | None, options: SourceOptions, log: Log
) -> list[Table]:
    """The one table of a text, or those on a workbook's visible sheets."""
    if not is_workbook(file):
        rows = max(readings_of(file, options.encoding, log), key=lambda rows: _merit(rows, index, file), default=[])
        return [_table(file, "", rows, index, file_column)]
    sheets = visible_sheets(file)
    merits = {name: _merit(rows, index, file) for name, rows in sheets.items()}
    best, *others = sorted(sheets, key=merits.__getitem__, reverse=True)
    tables = [_table(file, best, sheets[best], index, file_column)]
    for name in others:  # the numbers of a summary may match images by chance
        _, matches, _ = merits[name]
        if matches and (split_mentioned(name) or any(map(_is_like(tables[0]), sheets[name]))):
            tables.append(_table(file, name, sheets[name], index, file_column))
    return tables


def _is_like(table: Table) -> Callable[[Cells], bool]:
    """A test for a row that continues `table` on another sheet: it names a file in that column, or is its header."""
    column = table.file_column
    return lambda row: column < len(row) and (has_image_suffix(row[column]) or row[column] == table.headings[column])


def _merit(rows: list[Cells], index: ImageIndex, file: Path) -> tuple[bool, int, int]:
    """Higher for a better reading: whether it has files' names, how many images it names, and its width."""
    matches = _matches(rows, index, file)
    width = sum(map(bool, rows[len(rows) // 2])) if rows else 0
    return any(matches[column] for column in _columns_of_names(rows)), max(matches, default=0), width


def _sample(rows: list[Cells]) -> list[Cells]:
    return rows[:: len(rows) // _SAMPLE_ROWS + 1]


def _matches(rows: list[Cells], index: ImageIndex, file: Path) -> list[int]:
    """For each column, how many different cells of a sample name an image."""
    columns = zip(*_sample(rows), strict=True)
    return [sum(map(bool, index.resolve(list(set(column)), file))) for column in columns]


def _columns_of_names(rows: list[Cells]) -> list[int]:
    """Those in which most cells end as an image's name does."""
    columns = enumerate(zip(*_sample(rows), strict=True))
    return [number for number, cells in columns if 2 * sum(map(has_image_suffix, cells)) >= len(cells)]


def _table(file: Path, sheet: str, rows: list[Cells], index: ImageIndex, file_column: str | None) -> Table:
    matches = _matches(rows, index, file)
    # Beside a column of files' names, numbers that match images are row numbers, even if those files are missing.
    candidates = _columns_of_names(rows) or range(len(matches))
    most = max(matches if file_column else (matches[column] for column in candidates), default=0)
    if not most:
        bare_names = [re.split(r"[/\\]", cell)[-1] for row in _sample(rows) for cell in row if has_image_suffix(cell)]
        is_about_other_files = not any(index.resolve(bare_names, file))
        raise (UnrelatedTableError if is_about_other_files else UnreadableTableError)(
            f"No column of {file} names the images. It needs one with their names, or with paths that end as theirs "
            "do. Is the source the folder of these images, and are all quotation marks closed?"
        )
    best = [column for column in candidates if matches[column] == most] or [matches.index(most)]
    names = [row[best[0]] for row in rows]
    header, rows = _divide_at_header(rows, names, index.resolve(names, file))
    headings = [text if text and header.count(text) == 1 else str(number) for number, text in enumerate(header, 1)]

    column = _find(headings, file_column) if file_column else _evident(headings, rows, best, index, file)
    if column is None:
        choices = _choices(headings, range(len(headings)))
        raise UnreadableTableError(f"file_column={file_column!r} is not one column of {file}. Choose from {choices}.")
    return Table(file, sheet, headings, rows, column, index.resolve([row[column] for row in rows], file))


def _divide_at_header(rows: list[Cells], names: list[str], images: list[list[Path]]) -> tuple[Cells, list[Cells]]:
    """Above the first image lie titles, the header, and rows whose images are missing. Those repeat a value."""
    first = next(number for number, found in enumerate(images) if found)
    values = [set(column) - {""} for column in zip(*rows[first:], strict=True)]
    needed = min(sum(map(bool, rows[first])), 2)
    above = [
        number
        for number, row in enumerate(rows[:first])
        if sum(map(bool, row)) >= needed and not has_image_suffix(names[number])
        if not any(cell in column for cell, column in zip(row, values, strict=True))
    ]
    # A row of units may lie below the header, and has none for the files.
    headers = [number for number in above if re.match(r"\w", names[number])] or above
    return (rows[headers[-1]], rows[above[-1] + 1 :]) if headers else ([""] * len(values), rows)


def _evident(headings: Cells, rows: list[Cells], best: list[int], index: ImageIndex, file: Path) -> int:
    best = [column for column in best if not all(row[column].isdecimal() for row in rows)] or best
    best = [column for column in best if not headings[column].isdecimal()] or best  # pandas gives its index none
    named = [index.resolve([row[column] for row in _sample(rows)], file) for column in best]
    fewest = min(range(len(best)), key=lambda number: sum(map(len, named[number])))  # a path says more than a name
    for images in named:
        if any(all(pair) and pair[0][0] not in pair[1] for pair in zip(named[fewest], images, strict=True)):
            raise UnreadableTableError(
                f"Several columns of {file} name the images. Pass `file_column` with one of {_choices(headings, best)}."
            )
    return best[fewest]


def _find(headings: Cells, name: str) -> int | None:
    for number, heading in enumerate(headings):
        if heading.casefold() == name.casefold():
            return number
    return int(name) - 1 if name.isdecimal() and 1 <= int(name) <= len(headings) else None


def _choices(headings: Cells, columns: Iterable[int]) -> str:
    return ", ".join(
        heading if heading.isdecimal() else repr(heading) for heading in map(headings.__getitem__, columns)
    )
