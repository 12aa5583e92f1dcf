"""The manifest: a table of rows under fixed headings, which `prepare` both writes and takes as a source."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from ...system.spreadsheets import from_cell, write_csv
from ..labels import class_name
from ..rows import Row
from .columns import several_labels
from .options import Log, SourceOptions
from .sheets import readings_of
from .split_names import split_named


def write_manifest(file: Path, rows: Iterable[Row]) -> None:
    """Each row's `file` is its copy below the manifest's folder. A photo has one line for each of its masks."""
    rows = list(rows)
    target = "mask" if rows[0].masks else "label"
    lines = (
        (str(Path(row.name).absolute()), own, row.split, min(row.groups, default=""), row.file)
        for row in rows
        for own in [str(Path(mask).absolute()) for mask in row.masks] or [row.label or ""]
    )
    write_csv(file, ("file", target, "split", "group", "copy"), lines)


def manifest_lines(file: Path, encoding: str | None, log: Log) -> Iterator[dict[str, str]]:
    """Each line's cells, by their headings. A title may lie above those."""
    for cells in readings_of(file, encoding, log):
        for number, headings in enumerate([cell.casefold() for cell in line] for line in cells[:20]):
            if "file" in headings and ("label" in headings) != ("mask" in headings):
                yield from (dict(zip(headings, map(from_cell, line), strict=True)) for line in cells[number + 1 :])
                return
    raise ValueError(
        f"{file} is no manifest, which has the columns file, either label or mask, and optionally split and group. "
        "For any other table, give the images' folder as the source, and the table as `labels`."
    )


def path_in(manifest: Path, cell: str) -> str:
    """A cell's path counts from the manifest's folder. Below the working directory, it is given from there."""
    path = Path(os.path.normpath(manifest.parent.resolve() / cell.replace("\\", "/")))
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def read_manifest(file: Path, options: SourceOptions, log: Log) -> list[Row]:
    of_masks = ["ignore", "background", "binary", "labels", "encoding"]
    options.refuse([name for name in options.given() if name not in of_masks], "A manifest says all of each file.")
    rows: dict[str, Row] = {}
    for line in (line for line in manifest_lines(file, options.encoding, log) if line["file"]):
        photo, split, label = path_in(file, line["file"]), line.get("split"), class_name(line.get("label", "")) or None
        masks = (path_in(file, line["mask"]),) if line.get("mask") else ()
        for path in (path for path in (photo, *masks) if not Path(path).is_file()):
            raise FileNotFoundError(f"{file} names {path}, but there is no such file. Correct that line, or delete it.")
        if split and not split_named(split):
            raise ValueError(f"{file} puts {photo} in the split {split!r}. Write train, validation, test or nothing.")
        row = Row(photo, label, masks, split_named(split or ""), tuple(filter(None, [line.get("group")])))
        earlier = rows.get(photo, row._replace(masks=()))
        if earlier.label != label:
            raise several_labels(photo, [str(earlier.label), str(label)], file)
        if (earlier.split, earlier.groups) != (row.split, row.groups):
            raise ValueError(f"{file} gives {photo} several splits or groups. Keep one.")
        rows[photo] = row._replace(masks=tuple(dict.fromkeys(earlier.masks + masks)))
    return list(rows.values())
