"""Find the tables that speak of a source's images, whether or not the user named them."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...system.outputs import read_ledger
from ...system.wording import listed
from .columns import evident_label_columns, may_hold_labels
from .groups import heads_groups
from .image_index import ImageIndex
from .options import Log, SourceOptions
from .sheets import TABLE_SUFFIXES, UnreadableTableError
from .split_names import split_mentioned, split_named
from .tables import Table, UnrelatedTableError, read_tables

_LIST_SUFFIXES = (".txt", ".lst", ".list", ".json", "")
_OWN_LABELS = ("metadata", "_classes")  # what the Hugging Face Hub and Roboflow call the table of a folder's labels


def find_tables(
    source: Path, images: Sequence[Path], other_files: Sequence[Path], options: SourceOptions, log: Log
) -> tuple[list[Table], list[Table]]:
    """The tables that give the labels, and the other tables, which may still mark splits or groups."""
    given = {Path(file).resolve(): Path(file) for file in options.labels}
    found = {file.resolve(): file for file in (*other_files, *_beside(source, options)) if _may_be_table(file)}
    if not given and not found:
        return [], []
    index, with_labels, others = ImageIndex(source, images), [], []
    for real, file in (found | given).items():
        has_labels = real in given and not options.masks
        try:
            tables = read_tables(file, index, options.file_column if real in given or not given else None, options, log)
        except UnreadableTableError as error:
            matters = split_mentioned(file.stem) == "test" or file.stem in _OWN_LABELS
            if has_labels:
                raise
            if matters and not isinstance(error, UnrelatedTableError):
                raise ValueError(f"{error} If it does not apply, move it out of the source.") from error
        else:
            with_labels += tables if has_labels else []
            others += [
                table for table in tables if not has_labels and _is_about_the_images(table, len(images), options)
            ]
    if not (given or options.class_level or options.masks):
        own = [table for table in others if table.file.stem in _OWN_LABELS]
        if options.label_column or any(evident_label_columns(table, options) for table in own):
            with_labels, others = own, [table for table in others if table not in own]
    return sorted(with_labels, key=is_for_testing), others


def advice_on_labels(tables: Sequence[Table], other_files: Sequence[Path], options: SourceOptions) -> str:
    """How to take the labels from the largest of these tables, and from those of its form."""
    tables = [table for table in tables if may_hold_labels(table, options)]
    files = [file for file in other_files if file.suffix.lower() in TABLE_SUFFIXES][:1]
    if tables:
        largest = max(tables, key=lambda table: (not is_for_testing(table), sum(map(bool, table.images))))
        files = list(dict.fromkeys(table.file for table in tables if table.headings == largest.headings))
    return f"labels={list(map(str, files)) or 'FILE'} if a table has the labels"


def check_agrees_with_folders(table: Table, labels: Mapping[Path, str], options: SourceOptions, remedy: str) -> None:
    """Stop if a table may hold other classes than the folders do, as beside part_1/ and part_2/."""
    classes = [labels.get(images[0]) if len(images) == 1 else None for images in table.images if images]
    columns = may_hold_labels(table, options)
    if not columns or 4 * sum(map(bool, classes)) < len(labels):
        return
    for chosen in filter(None, (evident_label_columns(table, options), *([column] for column in columns))):
        pairs = {row for row in zip(classes, *map(table.values, chosen), strict=True) if row[0]}
        if len(pairs) == len({name for name, *_ in pairs}):
            return
    raise ValueError(f"No column of {table} agrees with the folders {listed(sorted(set(labels.values())))}. {remedy}")


def is_for_testing(table: Table) -> bool:
    return split_mentioned(table.name) == "test"


def _beside(source: Path, options: SourceOptions) -> list[Path]:
    """Where photos and masks have a folder each, their tables lie beside those. VOC keeps its lists in ImageSets."""
    parents = {Path(os.path.normpath(place / "..")) for place in (source, *map(Path, options.masks))}
    if not any(Path(place).resolve() != source.resolve() for place in options.masks) or len(parents) > 1:
        return []
    (parent,) = parents
    lists = parent / "ImageSets"
    return sorted(
        [*parent.iterdir(), *(lists.glob("Segmentation/*") if (lists / "Segmentation").is_dir() else lists.rglob("*"))]
    )


def _may_be_table(file: Path) -> bool:
    suffix = file.suffix.lower()
    is_list_of_a_split = suffix in _LIST_SUFFIXES and (split_mentioned(file.stem) or "split" in file.stem.lower())
    if not (suffix in TABLE_SUFFIXES or is_list_of_a_split) or not file.is_file() or not file.stat().st_size:
        return False
    return all(name != file.name for _, name in read_ledger(file.parent))  # our own results say nothing new


def _is_about_the_images(table: Table, count: int, options: SourceOptions) -> bool:
    """Numbers may match a few numbered images by chance, as may the values in a table of the masks' classes."""
    names = table.values(table.file_column)
    if split_mentioned(table.name) or not all(name.removesuffix(".0").isdecimal() for name in names):
        return True
    flagged = [options.split_column, *options.group_column]
    has_marks = any(heads_groups(own) or own in flagged for own in table.headings) or any(
        map(split_named, table.rows[0])
    )
    return 2 * len(names) > count and (has_marks or not options.masks)
