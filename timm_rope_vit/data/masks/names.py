"""The names of the masks' values, from the user's table or from one that a labelling tool left beside them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ..labels import as_line
from ..readers.options import Log, SourceOptions
from ..readers.sheets import Cells, read_text, readings_of
from ..rows import Row
from .values import MaskValue

_CVAT, _ROBOFLOW, _LABELME = "labelmap.txt", "_classes.csv", "class_names.txt"
_CVAT_ROW = re.compile(r"^([^#\n].*?):(\d+,\d+,\d+):", re.MULTILINE)
_VALUE = re.compile(r"#[0-9a-fA-F]{6}|\b\d+[,;\s]+\d+[,;\s]+\d+\b|\d+")
_CHANNEL_HEADINGS = (("r", "g", "b"), ("red", "green", "blue"))


def read_names(rows: Sequence[Row], options: SourceOptions, log: Log) -> dict[MaskValue, str]:
    """A tool's table lies with the masks, or one folder above. One that names the images is no table of names."""
    tables = [Path(file) for file in options.labels if Path(file).resolve() not in log.tables]
    folders = {Path(mask).absolute().parent for row in rows for mask in row.masks}
    beside = (
        folder / name
        for own in sorted(folders)
        for folder in (own.parent, own)
        for name in (_CVAT, _ROBOFLOW, _LABELME)
    )
    names: dict[MaskValue, str] = {}
    for table in tables or dict.fromkeys(filter(Path.is_file, beside)):
        for value, name in _names_in(table, options.encoding, log).items():
            if names.setdefault(value, name) != name:
                raise ValueError(
                    f"{table} calls {value} {name!r}, but another table calls it {names[value]!r}. Correct one."
                )
        log.conclude(f"Classes: named by {table}.")
    return names


def _names_in(table: Path, encoding: str | None, log: Log) -> dict[MaskValue, str]:
    """Each row holds a name, and a value or a colour, in any order. Other rows, such as headings, mean nothing."""
    text = read_text(table, encoding, log) if table.suffix == ".txt" else ""
    if rows := _CVAT_ROW.findall(text):
        return {MaskValue.parse(colour): as_line(name) for name, colour in rows}
    if table.name == _LABELME:
        return {MaskValue(value): as_line(name) for value, name in enumerate(text.splitlines())}
    named_values = (map(_named_value, _with_rgb_last(rows)) for rows in readings_of(table, encoding, log))
    names = max((dict(filter(None, rows)) for rows in named_values), key=len, default={})
    if not names:
        raise ValueError(f"{table} names no class. Give rows such as `road,1`, `road,#804080` or `road,128,64,128`.")
    return names


def _with_rgb_last(rows: Iterable[Cells]) -> Iterator[Cells]:
    """Headings may give the channels in another order, as OpenCV's b, g, r."""
    channels: list[int] = []
    for row in rows:
        headings = [cell.casefold() for cell in row]
        if words := next((words for words in _CHANNEL_HEADINGS if set(words) <= set(headings)), None):
            channels = list(map(headings.index, words))
        others = [cell for column, cell in enumerate(row) if column not in channels]
        yield others + [row[column] for column in channels if column < len(row)]


def _named_value(row: Sequence[str]) -> tuple[MaskValue, str] | None:
    bare_cells = {cell: cell.strip("()[] ").removesuffix(".0") for cell in row}
    values = [bare_cells[cell] for cell in row if _VALUE.fullmatch(bare_cells[cell])]
    words = [cell for cell in row if cell and bare_cells[cell] not in values]
    if not values or not words:
        return None
    numbers = [number for cell in values if cell[0] != "#" for number in re.findall(r"\d+", cell)]
    colours = [cell for cell in values if cell[0] == "#"] or [",".join(numbers[-3:])] * (len(numbers) >= 3)
    value = int(numbers[0]) if len(numbers) in (1, 4) else None
    if value is None and not colours:
        return None
    return MaskValue(value, MaskValue.parse(colours[0]).colour if colours else None), as_line(words[0])
