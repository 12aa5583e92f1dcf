"""Write a CSV file that Excel opens correctly, and in which a user's text never becomes a formula."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

_LIKE_A_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def write_csv(file: Path, headings: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Excel needs the byte-order mark to read UTF-8."""
    with file.open("w", newline="", encoding="utf-8-sig", errors="backslashreplace") as stream:
        writer = csv.writer(stream)
        writer.writerow(headings)
        writer.writerows(map(_as_cell, row) for row in rows)


def _as_cell(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and _LIKE_A_FORMULA.match(value) else value


def from_cell(cell: str) -> str:
    """The text that `write_csv` was given."""
    return cell.removeprefix("'") if _LIKE_A_FORMULA.match(cell) else cell
