"""Turn a table's file into rows of text, however it was saved."""

import csv
import io
import json
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import chardet

from .options import Log
from .split_names import split_mentioned

Cells = list[str]

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl")
MISSING_VALUES = frozenset({"", "nan", "n/a", "#n/a", "null"})  # in lower case
_DELIMITERS = ",;\t| "
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252", "cp1251", "cp932", "gb18030")
# chardet is never sure of a few Western accents, but it is less sure still where it mistakes other scripts for them.
_LEAST_CONFIDENCE, _LEAST_CONFIDENCE_IN_WESTERN = 0.1, 0.005


class UnreadableTableError(ValueError):
    """The file is no table, or does not show which images its rows mean."""


def is_workbook(file: Path) -> bool:
    return zipfile.is_zipfile(file)


def visible_sheets(file: Path) -> dict[str, list[Cells]]:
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


def readings_of(file: Path, encoding: str | None, log: Log) -> Iterable[list[Cells]]:
    """The rows of each sheet, or of a text under each delimiter."""
    return (
        visible_sheets(file).values() if is_workbook(file) else _readings_of_text(file, read_text(file, encoding, log))
    )


def read_text(file: Path, encoding: str | None, log: Log) -> str:
    content = file.read_bytes()
    if encoding is None:
        # The files' names would drown the few words that show the encoding.
        words = b" ".join(cell for cell in re.split(rb"[,;\t\r\n]", content) if not cell.isascii())
        guess = chardet.detect(words, include_encodings=_ENCODINGS, no_match_encoding=None) if words else None
        encoding = guess["encoding"] if guess else "utf-8"
        least = _LEAST_CONFIDENCE_IN_WESTERN if encoding == "Windows-1252" else _LEAST_CONFIDENCE
        if encoding is None or (guess and guess["confidence"] < least):
            raise ValueError(
                f"{file} is not UTF-8, and does not show its encoding. Save it as UTF-8, or pass `encoding` with its "
                "own, such as cp1252, cp1251, shift_jis or gbk."
            )
    try:
        text = content.decode(encoding)
    except (LookupError, UnicodeError) as error:
        raise ValueError(f"{file} cannot be read as {encoding} ({error}). Pass `encoding` with its own.") from error
    if not encoding.lower().replace("-", "").startswith("utf8"):
        log.conclude(f"Encoding: {file} was read as {encoding}.")
    return text.removeprefix("\ufeff")


def _readings_of_text(file: Path, text: str) -> Iterator[list[Cells]]:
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


def _json_lines(text: str, file: Path) -> list[Cells]:
    try:
        records = [dict(json.loads(line)) for line in io.StringIO(text, newline=None) if line.strip()]
    except (TypeError, ValueError) as error:
        raise UnreadableTableError(f"{file} does not hold one JSON object on each line ({error}).") from error
    keys = list(dict.fromkeys(key for record in records for key in record))
    return _tidy([keys, *([_as_text(record.get(key)) for key in keys] for record in records)])


def _json_lists(text: str, file: Path) -> list[Cells]:
    """Every string, with the split that a key above it speaks of. So a list of files may be nested in any way."""

    def strings(value: object, split: str) -> Iterator[Cells]:
        if isinstance(value, str):
            yield [value, split]
        elif isinstance(value, list):
            for item in value:
                yield from strings(item, split)
        elif isinstance(value, dict):
            split = split_mentioned(str(value.get("split"))) or split
            for key, item in value.items():
                yield from strings(item, split_mentioned(key) or split)

    try:
        return [["file", "split"], *strings(json.loads(text), "")]
    except ValueError as error:
        raise UnreadableTableError(f"{file} is damaged ({error}).") from error


def _as_text(value: object) -> str:
    if isinstance(value, list):
        return ";".join(map(_as_text, value))
    return "" if value is None else str(value)


def _tidy(rows: list[Cells]) -> list[Cells]:
    """The rows that are not empty, stripped and of one length."""
    width = max(map(len, rows), default=0)
    for row in rows:
        row[:] = [*map(str.strip, row), *[""] * (width - len(row))]
    return [row for row in rows if any(row)]
