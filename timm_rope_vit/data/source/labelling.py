"""Decide each image's class, split and groups, from all that a source's folders and tables say.

Whatever they say is either used, or plainly harmless, or a reason to stop and name the flag that settles it.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..finding import HIDDEN, Skip, find_images
from ..labels import class_name
from .class_folders import read_folders
from .columns import column_named, columns_like, label_columns, labels_in, several_labels
from .discovery import check_agrees_with_folders, find_tables, flags_for_labels
from .groups import Groups
from .marks import Marks
from .reading import Reading, listed
from .structure import Folder, Tree
from .table import Table

_MAX_UNMATCHED_SHARE = 0.25


class Labelled(NamedTuple):
    file: Path
    split: str | None  # as the user marked it
    label: str | None  # only a test image may lack one; it still keeps its copies out of training
    groups: tuple[str, ...]


class Source(NamedTuple):
    images: list[Labelled]
    conclusions: list[str]  # sentences for the user
    classes_are_certain: bool  # since a flag or a table gave them


def read_source(folder: Path, reading: Reading, skip: Skip) -> Source:
    """No image is decoded, so a doubt about the labels costs no waiting."""
    files, with_labels, others, unread = _find(folder, reading, skip)
    tree, tables = Tree(folder, files), [*with_labels, *others]
    _check_flags(tree, tables, reading)

    labels: dict[Path, str] = {}
    class_levels: dict[Folder, int] = {}
    top_splits: dict[Folder, str] = {}
    if with_labels:
        label_columns_of = _label_columns(with_labels, reading)
        chosen = label_columns_of[with_labels[0]]
        kind = "column" if len(chosen) == 1 else "one-hot columns"
        origin = f"the {kind} {with_labels[0].choices(chosen)} of {listed(map(str, with_labels))}"
    else:
        table_flags = flags_for_labels(others, unread)
        class_levels, top_splits = read_folders(tree, reading, table_flags)
        labels, label_columns_of = _labels_from_folders(tree, files, class_levels), {}
        _check_folders_are_meant(labels, class_levels, others, table_flags, reading)
        origin = f"the folders at level {' and '.join(map(str, sorted(set(class_levels.values()))))}"

    marks = Marks(tree, files, tree.marks(reading.split_names, class_levels, top_splits), reading)
    groups = Groups(reading)
    splits_of_tables = reading.split_names.among(table.name for table in tables)
    missing = []
    for table in tables:
        columns = label_columns_of.get(table, [])
        images, split_columns = marks.add_table(table, splits_of_tables.get(table.name), columns)
        groups.add_columns(table, images, used=[*columns, *split_columns])
        if columns:
            missing += _add_labels(labels, table, columns, images, reading)
    _check_rows_match(missing, [file for file in files if file not in labels], labels, marks)
    for name in missing:
        skip(Path(name), "in the table, but there is no such image.")
    marks.add_names(labels)
    marks.check_no_unknown_split(labels)
    marks.leave_some_for_training(labels)
    groups.add_levels(tree, files, class_levels)
    groups.choose(labels)

    labelled = []
    for file in files:
        label, mark = labels.get(file), marks.of_file.get(file)
        if label is None:
            skip(file, "the table has no label for it." if with_labels else "not in the folder of a class.")
        if label is not None or mark == "test":
            labelled.append(Labelled(file, mark, label, groups.of(file)))
    conclusions = [f"Classes: {origin}.", *marks.conclusions, *groups.conclusions]
    return Source(labelled, conclusions, bool(with_labels or reading.class_level))


def _find(folder: Path, reading: Reading, skip: Skip) -> tuple[list[Path], list[Table], list[Table], list[Path]]:
    """The images, the tables of their labels, the other tables, and the remaining files."""
    left_out: dict[Path, str] = {}
    files = list(find_images(folder, left_out.__setitem__))
    visible = [path for path, reason in left_out.items() if reason != HIDDEN]
    if not files:
        example = f" {visible[0]}: {left_out[visible[0]]}" if visible else ""
        raise ValueError(f"There are no images in {folder}.{example}")
    with_labels, others = find_tables(folder, files, visible, reading)
    read = {table.file.resolve() for table in (*with_labels, *others)}
    for path, reason in left_out.items():
        if path.resolve() not in read:
            skip(path, reason)
    return files, with_labels, others, [path for path in visible if path.resolve() not in read]


def _check_flags(tree: Tree, tables: Sequence[Table], reading: Reading) -> None:
    """A flag that names nothing would otherwise do nothing."""
    columns = {
        "--file-column": [reading.file_column],
        "--label-column": [reading.label_column],
        "--split-column": [reading.split_column],
        "--group-column": reading.group_columns,
        "--ignore-column": reading.ignored_columns,
    }
    for flag, names in columns.items():
        for name in filter(None, names):
            if not tables:
                raise ValueError(f"{flag} names a column of a table. Add --labels FILE.")
            if all(table.find(name) is None for table in tables):
                column_named(tables[0], name, flag)
    known = {name for folder in tree.sizes for name in folder} | {table.name for table in tables}
    for name in (*reading.split_names.train, *reading.split_names.test):
        if name not in known and not any(name in row for table in tables for row in table.rows):
            raise ValueError(f"--train and --test take a folder, a table or a value in one, but none is called {name}.")
    if reading.group_level and reading.group_level > max(map(len, tree.sizes)):
        raise ValueError(f"--group-level {reading.group_level} is deeper than any folder of images in {tree.source}.")


def _labels_from_folders(tree: Tree, files: Sequence[Path], class_levels: dict[Folder, int]) -> dict[Path, str]:
    classes = {folder: class_name(folder[level - 1]) for folder, level in class_levels.items()}
    return {file: classes[folder] for file in files if (folder := tree.folder_of(file)) in classes}


def _check_folders_are_meant(
    labels: dict[Path, str],
    class_levels: dict[Folder, int],
    tables: Sequence[Table],
    flags: str | None,
    reading: Reading,
) -> None:
    """`flags` would take the labels from the tables instead."""
    if reading.label_column:
        raise ValueError(f"--label-column names a column of a table. Add {flags or '--labels FILE'}.")
    if reading.class_level is None and labels:
        remedy = f"Pass {flags} if it has the labels; or --class-level {min(class_levels.values())} if the folders do."
        for table in tables:
            check_agrees_with_folders(table, labels, remedy)


def _label_columns(tables: Sequence[Table], reading: Reading) -> dict[Table, list[int]]:
    first, *others = tables
    chosen = label_columns(first, reading)
    return {first: chosen} | {table: columns_like(table, first, chosen, reading) for table in others}


def _add_labels(
    labels: dict[Path, str], table: Table, columns: list[int], images: Sequence[Path | None], reading: Reading
) -> list[str]:
    """Add a table's labels to `labels`. Returns the names in those of its rows that have no image."""
    missing = []
    for row, image, text in zip(table.rows, images, labels_in(table, columns, reading), strict=True):
        if text is None or not row[table.file_column]:
            continue
        label = sys.intern(class_name(text))
        if image is None:
            missing.append(row[table.file_column])
        elif labels.setdefault(image, label) != label:
            raise several_labels(image, [labels[image], label], table)
    return missing


def _check_rows_match(
    missing: Sequence[str], unlabelled: Sequence[Path], labels: dict[Path, str], marks: Marks
) -> None:
    """Rows without images are harmless, and so are images without rows. Many of both are a failure to match them."""
    unlabelled = [file for file in unlabelled if marks.of_file.get(file) != "test"]
    if min(len(missing), len(unlabelled)) > _MAX_UNMATCHED_SHARE * len(labels):
        raise ValueError(
            f"{len(missing):,} rows, such as {missing[0]}, name no image, and {len(unlabelled):,} images, such as "
            f"{unlabelled[0]}, have no row. Write the images' names or paths in those rows, or delete the rows."
        )
