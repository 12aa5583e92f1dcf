"""Turn a table's file into rows of text, however it was saved."""

import csv
import io
import json
import zipfile
from collections.abc import Iterator
from pathlib import Path

from bs4 import UnicodeDammit

from .split_names import split_named

Row = list[str]

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl")
MISSING_VALUES = frozenset({"", "nan", "n/a", "#n/a", "null"})  # in lower case
_DELIMITERS = ",;\t| "


class UnreadableTableError(ValueError):
    """The file is no table, or does not show which images its rows mean."""


def is_workbook(file: Path) -> bool:
    return zipfile.is_zipfile(file)


def visible_sheets(file: Path) -> dict[str, list[Row]]:
    from openpyxl import load_workbook

    try:
        workbook = load_workbook(io.BytesIO(file.read_bytes()), data_only=True)
    except (KeyError, zipfile.BadZipFile) as error:
        raise UnreadableTableError(f"{file} is no Excel workbook. Save it as .xlsx or as CSV.") from error
    sheets = {}
    for sheet in workbook.worksheets:
        if sheet.sheet_state != "visible":
            continue
        rows = [list(map(_as_text, row)) for row in sheet.values]
        for merged in sheet.merged_cells.ranges:  # only the first of the rows holds what all of them show
            first, column = merged.min_row - 1, merged.min_col - 1
            for row in rows[first : merged.max_row]:
                row[column] = rows[first][column]
        sheets[sheet.title] = _tidy(rows)
    return sheets


def readings_of_text(file: Path) -> Iterator[list[Row]]:
    """The rows of JSON, or those under each delimiter by which the text can be parsed."""
    # It follows a byte-order mark, and otherwise takes the first of these in which the bytes are valid.
    text = UnicodeDammit(file.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    if file.suffix.lower() == ".jsonl":
        yield _json_lines(text, file)
        return
    if file.suffix.lower() == ".json":
        yield _json_lists(text, file)
        return
    for delimiter in _DELIMITERS:
        try:
            yield _tidy(list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)))
        except csv.Error:
            continue


def _json_lines(text: str, file: Path) -> list[Row]:
    try:
        records = [dict(json.loads(line)) for line in io.StringIO(text, newline=None) if line.strip()]
    except (TypeError, ValueError) as error:
        raise UnreadableTableError(f"{file} does not hold one JSON object on each line ({error}).") from error
    keys = list(dict.fromkeys(key for record in records for key in record))
    return _tidy([keys, *([_as_text(record.get(key)) for key in keys] for record in records)])


def _json_lists(text: str, file: Path) -> list[Row]:
    """Every string, with the split that a key above it speaks of. So a list of files may be nested in any way."""

    def strings(value: object, split: str) -> Iterator[Row]:
        if isinstance(value, str):
            yield [value, split]
        elif isinstance(value, list):
            for item in value:
                yield from strings(item, split)
        elif isinstance(value, dict):
            split = split_named(str(value.get("split"))) or split
            for key, item in value.items():
                yield from strings(item, split_named(key) or split)

    try:
        return [["file", "split"], *strings(json.loads(text), "")]
    except ValueError as error:
        raise UnreadableTableError(f"{file} is damaged ({error}).") from error


def _as_text(value: object) -> str:
    if isinstance(value, list):
        return ";".join(map(_as_text, value))
    return "" if value is None else str(value)


def _tidy(rows: list[Row]) -> list[Row]:
    """The rows that are not empty, stripped and of one length."""
    width = max(map(len, rows), default=0)
    for row in rows:
        row[:] = [*map(str.strip, row), *[""] * (width - len(row))]
    return [row for row in rows if any(row)]
