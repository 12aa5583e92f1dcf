"""Labels from a table with a column of files and a column of classes, as Kaggle and spreadsheets give it."""

import csv
import io
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from unicodedata import normalize

from charset_normalizer import from_path

from .finding import Skip, image_suffixes
from .structure import Labelled, Tree, split_named

Row = list[str]

_DELIMITERS = ",;\t| "
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # those in which Excel saves text
_LABEL_HEADINGS = re.compile(r"(label|class|category|target)s?", re.IGNORECASE)
_SAMPLE_ROWS = 5000  # enough to tell the delimiter and the columns


class _Images:
    """Finds the images that a cell may mean: by path or name, with or without the suffix."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._by_stem: defaultdict[str, list[Path]] = defaultdict(list)
        for file in files:
            self._by_stem[_stem(file.name)].append(file)

    def named(self, cell: str) -> list[Path]:
        parts = [part for part in cell.replace("\\", "/").split("/") if part] or [""]
        found = self._by_stem.get(_stem(parts[-1]), [])
        for depth, part in enumerate(reversed(parts), 1):  # the rest of the path decides between namesakes
            if len(found) > 1:
                found = [file for file in found if file.parts[-depth:][0] == part] or found
        if len(found) > 1:
            found = [file for file in found if file.stem == parts[-1]] or found
        return found


def label_by_table(
    source: Path,
    files: Sequence[Path],
    skip: Skip,
    table: Path,
    file_column: str | None = None,
    label_column: str | None = None,
    train: str | None = None,
) -> Iterator[Labelled]:
    """Each file that the table names, with its class, and with the split that its folder's name shows."""
    images, tree = _Images(files), Tree(source, files)
    header, rows, matches = _read(table, images)
    file_index = _column(header, file_column, "--file-column") if file_column else _file_column(header, rows, matches)
    if label_column:
        label_index = _column(header, label_column, "--label-column")
    else:
        label_index = _label_column(header, [row for row in rows if images.named(row[file_index])], file_index)

    top = tree.unwrapped()
    by_name = {folder: split for folder in tree.children(top) if (split := split_named(folder[-1]))}
    splits = tree.splits(train) or by_name
    splits = splits if "train" in splits.values() else {}

    def split_of(file: Path) -> str:
        return splits.get(tree.folder_of(file)[: len(top) + 1], "train")

    labels: dict[Path, str] = {}
    for row in rows:
        name, label = row[file_index], row[label_index]
        found = images.named(name)
        if len(found) > 1:  # train/1.jpg and test/1.jpg
            found = [file for file in found if split_of(file) == (split_named(table.stem) or "train")] or found
        if len(found) > 1:
            raise ValueError(
                f"{name} in {table} could be {found[0]} or {found[1]}. "
                "Give the folder of the table's images as the source, or write their paths in the table."
            )
        if found and label and labels.get(found[0]) != label:  # a row may be repeated
            labels[found[0]] = label
            yield Labelled(found[0], split_of(found[0]), label)
        elif name and not found:
            skip(Path(name), "in the table, but there is no such image.")
    for file in files:
        if file not in labels:
            skip(file, "the table has no label for it.")


def _stem(name: str) -> str:
    """A spreadsheet drops the zeros of 007, and pandas writes it as 7.0."""
    stem, dot, suffix = name.rpartition(".")
    stem = stem if stem and (dot + suffix).lower() in image_suffixes() else name
    number = re.fullmatch(r"0*(\d+)(\.0)?", stem)
    return number[1] if number else normalize("NFC", stem).lower()


def _read(table: Path, images: _Images) -> tuple[Row, list[Row], list[int]]:
    """The headings, the rows below them, and for each column the number of images that a sample of it names."""

    def matches(rows: list[Row]) -> list[int]:
        columns = zip(*rows[:_SAMPLE_ROWS], strict=True)
        return [len({file for cell in column for file in images.named(cell)[:1]}) for column in columns]

    rows = max(map(_rectangular, _readings(table)), key=lambda rows: max(matches(rows), default=0))
    counts = matches(rows)
    if not any(counts):
        raise ValueError(
            f"No column of {table} names the images. It needs one with their names or paths, and one with classes."
        )
    first = next(i for i, row in enumerate(rows) if images.named(row[counts.index(max(counts))]))
    # Above the first image lie titles, the header, and rows whose images are missing. Those repeat a class.
    values = [set(column) - {""} for column in zip(*rows[first:], strict=True)]
    for i in reversed(range(first)):
        if not any(cell in column for cell, column in zip(rows[i], values, strict=True)):
            return rows[i], rows[i + 1 :], counts
    return [""] * len(counts), rows, counts


def _readings(table: Path) -> Iterator[list[Row]]:
    """The rows of each sheet of a workbook, or those of a text under each delimiter."""
    if zipfile.is_zipfile(table):
        yield from _sheets(table)
        return
    text = from_path(table, cp_isolation=_ENCODINGS).best()
    if text is None:
        raise ValueError(f"{table} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV in UTF-8, or as .xlsx.")
    for delimiter in _DELIMITERS:
        try:
            yield list(csv.reader(io.StringIO(str(text), newline=""), delimiter=delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise ValueError(f"{table} is no table ({error}). Check its quotation marks.") from error


def _sheets(table: Path) -> list[list[Row]]:
    from openpyxl import load_workbook

    try:
        workbook = load_workbook(io.BytesIO(table.read_bytes()), data_only=True)
    except (KeyError, zipfile.BadZipFile) as error:
        raise ValueError(f"{table} is no Excel workbook. Save it as .xlsx or as CSV.") from error
    return [[["" if cell is None else str(cell) for cell in row] for row in s.values] for s in workbook.worksheets]


def _rectangular(rows: list[Row]) -> list[Row]:
    """The rows with at least two values, stripped and of one length."""
    rows = [[cell.strip() for cell in row] for row in rows]
    rows = [row for row in rows if sum(map(bool, row)) > 1]
    width = max(map(len, rows), default=0)
    return [row + [""] * (width - len(row)) for row in rows]


def _column(header: Row, name: str, flag: str) -> int:
    headings = [heading.casefold() for heading in header]
    if headings.count(name.casefold()) == 1:
        return headings.index(name.casefold())
    if name.isdecimal() and 1 <= int(name) <= len(header):
        return int(name) - 1
    raise ValueError(
        f"{flag} {name} is not one column of the table. Choose from {_choices(header, range(len(header)))}."
    )


def _file_column(header: Row, rows: list[Row], matches: list[int]) -> int:
    best = [i for i, count in enumerate(matches) if count == max(matches)]
    best = [i for i in best if not all(row[i].isdecimal() for row in rows)] or best  # row numbers match by chance
    best = [i for i in best if header[i]] or best  # pandas gives its index no heading
    if len({tuple(_stem(Path(row[i]).name) for row in rows) for i in best}) > 1:
        raise ValueError(f"Several columns name the images. Pass --file-column with one of {_choices(header, best)}.")
    return best[0]


def _label_column(header: Row, rows: list[Row], file_index: int) -> int:
    others = [i for i in range(len(header)) if i != file_index and any(row[i] for row in rows)]
    by_heading = [i for i, heading in enumerate(header) if i != file_index and _LABEL_HEADINGS.fullmatch(heading)]
    repeating = [i for i in others if 1 < len({row[i] for row in rows}) < len(rows)]
    for candidates in (by_heading, others, repeating):
        if len(candidates) == 1:
            return candidates[0]
    raise ValueError(
        f"Several columns may hold the classes. Pass --label-column with one of {_choices(header, others)}."
    )


def _choices(header: Row, columns: Sequence[int]) -> str:
    """A column without a heading of its own goes by its number."""
    return ", ".join(repr(header[i]) if header[i] and header.count(header[i]) == 1 else str(i + 1) for i in columns)
