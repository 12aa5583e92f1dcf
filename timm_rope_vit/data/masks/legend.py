"""The classes of a set of masks: their paints, and their names from a table if there is one."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..labels import as_line
from ..source.sheets import Row, is_workbook, readings_of_text, visible_sheets
from .paints import UNPAINTED, Census, Paint, meant_keys, paint_of, parse_paint

_PAINT = re.compile(r"#[0-9a-fA-F]{6}|\b\d+[,;\s]+\d+[,;\s]+\d+\b|\d+")
_CHANNEL_HEADINGS = (("r", "g", "b"), ("red", "green", "blue"))
_MIN_MEANT_SHARE = 0.2  # of the pixels; JPEG leaves a mask more, and a photo has less


class Legend(NamedTuple):
    names: list[str]
    paints: list[Paint]
    ignored: list[Paint]


def read_names(tables: Iterable[Path]) -> dict[Paint, str]:
    return {paint: name for table in tables for paint, name in _names_in(table).items()}


def _names_in(table: Path) -> dict[Paint, str]:
    """Each row holds a name, and a value or a colour, in any order. Other rows, such as headings, mean nothing."""
    readings = visible_sheets(table).values() if is_workbook(table) else readings_of_text(table)
    named_paints = (map(_named_paint, _with_rgb_last(rows)) for rows in readings)
    names = max((dict(filter(None, rows)) for rows in named_paints), key=len, default={})
    if not names:
        raise ValueError(f"{table} names no class. Give rows such as `road,1`, `road,#804080` or `road,128,64,128`.")
    return names


def _with_rgb_last(rows: Iterable[Row]) -> Iterator[list[str]]:
    """Headings may give the channels in another order, as OpenCV's b, g, r."""
    channels: list[int] = []
    for row in rows:
        headings = [cell.casefold() for cell in row]
        if words := next((words for words in _CHANNEL_HEADINGS if set(words) <= set(headings)), None):
            channels = list(map(headings.index, words))
        others = [cell for column, cell in enumerate(row) if column not in channels]
        yield others + [row[column] for column in channels if column < len(row)]


def _named_paint(row: Sequence[str]) -> tuple[Paint, str] | None:
    bare_cells = {cell: cell.strip("()[] ").removesuffix(".0") for cell in row}
    paints = [bare_cells[cell] for cell in row if _PAINT.fullmatch(bare_cells[cell])]
    words = [cell for cell in row if cell and bare_cells[cell] not in paints]
    if not paints or not words:
        return None
    numbers = [number for cell in paints if cell[0] != "#" for number in re.findall(r"\d+", cell)]
    colours = [cell for cell in paints if cell[0] == "#"] or [",".join(numbers[-3:])] * (len(numbers) >= 3)
    value = int(numbers[0]) if len(numbers) in (1, 4) else None
    if value is None and not colours:
        return None
    return Paint(value, parse_paint(colours[0]).colour if colours else None), as_line(words[0])


def find_legend(
    census: Census, palettes: Iterable[dict[int, int]], names: dict[Paint, str], ignore: Sequence[Paint]
) -> Legend:
    """`palettes` gives each mask's index for its colours. They count only if all masks agree on them."""
    places = {place for palette in palettes for place in palette.items()}
    index_of = dict(places)
    if len(set(index_of.values())) < len(places) or not census.pixels.keys() <= index_of.keys():
        index_of = {}
    named_keys = [key for key in census.pixels if _is_among(paint_of(key, index_of.get(key)), names)] if names else []
    keys = meant_keys(census, [*named_keys, *(paint.key for paint in ignore)])
    paints = [paint_of(key, index_of.get(key)) for key in keys]
    paints.sort(key=lambda paint: (paint.value is None, paint.value, paint.key))
    ignored = [paint for paint in paints if _is_among(paint, ignore)]
    paints = [paint for paint in paints if paint not in ignored]
    if len(paints) > UNPAINTED or sum(census.pixels[key] for key in keys) < _MIN_MEANT_SHARE * census.pixels.total():
        raise ValueError(
            f"The masks have {len(census.pixels):,} colours, as photos do. Give the photos first, and to --masks "
            f"images with one flat colour for each of at most {UNPAINTED} classes."
        )
    if len(paints) < 2:
        raise ValueError(
            f"A segmenter needs two classes, but the masks have {len(paints)}. Transparent pixels count as unpainted, "
            "so paint some of the background too, in a colour of its own."
        )
    return Legend(_names_of(paints, names), paints, ignored)


def _is_among(paint: Paint, others: Iterable[Paint]) -> bool:
    return any(map(paint.is_meant_by, others))


def _names_of(paints: list[Paint], table: dict[Paint, str]) -> list[str]:
    """A paint that the table lacks is its own name. Two of one name stay two classes, each with its paint."""
    if table and not any(_is_among(paint, table) for paint in paints):
        found = ", ".join(map(str, paints))
        raise ValueError(f"The table names none of the masks' colours or values, which are {found}. Correct it.")
    names = []
    for paint in paints:
        rows = sorted(filter(paint.is_meant_by, table), key=lambda row: row.key != paint.key)
        names.append(table[rows[0]] if rows else str(paint))
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({paint})" for name, paint in zip(names, paints, strict=True)]
