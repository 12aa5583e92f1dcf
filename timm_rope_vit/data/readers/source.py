"""Make rows of all that a source says of its images.

Whatever it says is either exact and used, or plainly harmless, or a reason to stop and name the flag that settles it.
No image is decoded, so a doubt costs no waiting.
"""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...system.wording import listed
from ..finding import HIDDEN, find_images
from ..labels import class_name
from ..rows import Row
from .columns import evident_label_columns, free_columns, label_columns, labels_in, several_labels
from .discovery import advice_on_labels, check_agrees_with_folders, find_tables, is_for_testing
from .folders import Tree
from .groups import Candidate, choose_groups, roboflow_original
from .manifest import read_manifest
from .marks import Marks
from .options import Log, SourceOptions
from .pairing import pair_masks
from .pattern import read_pattern
from .sheets import MISSING_VALUES
from .split_names import SplitNames, split_mentioned
from .tables import Table

_MAX_UNMATCHED_SHARE = 0.25


def read_source(source: Path, options: SourceOptions, log: Log) -> list[Row]:
    """The labelled images of a folder or a manifest, and its unlabelled test images."""
    if not source.exists():
        raise FileNotFoundError(f"There is no folder {source}. Give the one that holds the images, or a manifest.")
    rows = read_manifest(source, options, log) if source.is_file() else _read_folder(source, options, log)
    if not any(row.masks for row in rows):
        options.refuse(["ignore", "background", "binary"], "These images have no `masks`.")
    return [row for row in rows if row.is_labelled or row.split == "test"]


def _read_folder(source: Path, options: SourceOptions, log: Log) -> list[Row]:
    others: dict[Path, str] = {}
    files, masks = list(find_images(source, others.__setitem__)), dict[Path, list[Path]]()
    if not files:
        example = next((f" {path}: {reason}" for path, reason in others.items()), "")
        raise ValueError(f"There are no images in {source}.{example}")
    if options.masks:
        options.refuse(["class_level", "label_column"], "With `masks`, the classes come from the masks.")
        files, masks = pair_masks(source, files, others, options, log)
    files, captures = read_pattern(options.pattern, source, files, log) if options.pattern else (files, {})
    if "label" in captures:
        options.refuse(["class_level", "label_column", "masks"], "The pattern gives the labels.")
    visible = [path for path, reason in others.items() if reason != HIDDEN]
    with_labels, tables = find_tables(source, files, visible, options, log)
    tables = [*with_labels, *tables]
    _check_column_flags(tables, options)
    log.tables = {table.file.resolve() for table in tables}
    read = log.tables | {Path(file).resolve() for file in options.labels}
    for path in (path for path in others if path.resolve() not in read):
        log.skip(path, others[path])

    names = SplitNames(options)
    tree, marks = Tree(source, files, names), Marks(names, options, log)
    labels: dict[Path, str] = {}
    if "label" in captures:
        labels, with_labels = _labels_from_pattern(captures["label"], tree, log), []
    elif not with_labels and not masks:
        labels = _labels_from_folders(tree, tables, advice_on_labels(tables, visible, options), options, log)
    trees = [(tree, None), *_trees_of_masks(masks, names)]
    for own, photo_of in trees:
        marks.add_folders(own, photo_of)
    candidates = _read_tables(tables, with_labels, files, labels, marks, options, log)
    if "split" in captures:
        marks.add_pattern(captures["split"])
    else:
        for own, _ in trees:
            own.check_no_doubtful_split()
        marks.add_names([] if options.ignore_names else files, labels)
    for own, photo_of in () if marks.of_file else trees:
        marks.add_folders(own, photo_of, with_shared=True)
    names.check_all_used()
    marks.check_one_division()

    candidates |= _levels_as_candidates(tree, options)
    if "group" in captures:
        candidates["the pattern"] = Candidate("", True, "", captures["group"])
    groups = choose_groups(candidates, labels, options, log)
    lack = "the table has no label for it." if with_labels else "not in the folder of a class."
    for file in (file for file in files if file not in labels and file not in masks):
        log.skip(file, "it has no mask." if masks else lack)
    return [
        Row(
            str(file),
            labels.get(file),
            tuple(map(str, masks.get(file, ()))),
            marks.of_file.get(file),
            (*groups.get(file, ()), *roboflow_original(file)),
        )
        for file in files
    ]


def _check_column_flags(tables: Sequence[Table], options: SourceOptions) -> None:
    """A flag that names nothing would otherwise do nothing."""
    for argument in (name for name in options.given() if name.endswith("_column")):
        value = getattr(options, argument)
        for name in value if isinstance(value, tuple) else [value]:
            if not tables:
                raise ValueError(f"`{argument}` names a column of a table, but none names the images. Add labels=FILE.")
            if all(table.find(name) is None for table in tables):
                tables[0].column_named(name, argument)


def _labels_from_pattern(values: Mapping[Path, str], tree: Tree, log: Log) -> dict[Path, str]:
    for file, value in values.items():  # a class's folder marks no split
        folder = tree.folder_of.get(file, ())
        tree.classes |= {folder[: len(folder) - folder[::-1].index(value)]} if value in folder else set()
    log.conclude("Classes: the pattern.")
    return {file: class_name(value) for file, value in values.items()}


def _labels_from_folders(
    tree: Tree, tables: Sequence[Table], with_table: str, options: SourceOptions, log: Log
) -> dict[Path, str]:
    options.refuse(["label_column"], f"The folders give the classes, unless you pass {with_table}.")
    labels = tree.read_classes(options, with_table)
    levels = sorted(set(map(len, tree.classes)))
    if len(set(labels.values())) < 2 and "FILE" not in with_table:
        raise ValueError(f"The images in {tree.root} are not in one subfolder per class. Pass {with_table}.")
    for table in () if options.class_level or not labels else tables:
        remedy = f"Pass {with_table}; or class_level={levels[0]} if the folders do."
        check_agrees_with_folders(table, labels, options, remedy)
    log.conclude(f"Classes: the folders at level {' and '.join(map(str, levels)) or 1}.")
    return labels


def _trees_of_masks(masks: Mapping[Path, Sequence[Path]], names: SplitNames) -> list[tuple[Tree, dict[Path, Path]]]:
    """The tree below the folder that holds them all, if there are masks, with the photo of each."""
    photo_of = {Path(os.path.realpath(mask.parent), mask.name): photo for photo, own in masks.items() for mask in own}
    if not photo_of or len(photo_of) < len(masks):  # one file, as COCO's, serves many photos
        return []
    root = Path(os.path.commonpath([mask.parent for mask in photo_of]))
    return [(Tree(root, photo_of, names), photo_of)]


def _read_tables(
    tables: Sequence[Table],
    with_labels: Sequence[Table],
    files: Sequence[Path],
    labels: dict[Path, str],
    marks: Marks,
    options: SourceOptions,
    log: Log,
) -> dict[str, Candidate]:
    """Add to `labels` and `marks`. Returns the other columns; those that share a heading are one."""
    columns_of = _label_columns(with_labels, options, log)
    names = [table.name for table in tables]
    splits = {name: split_mentioned(name) for name in names} | marks.names.among(names)
    candidates: dict[str, Candidate] = {}
    missing = []
    for table in tables:
        columns = columns_of.get(table, [])
        images, split_columns = marks.add_table(table, splits[table.name], columns)
        chosen = [column for column in map(table.find, options.group_column) if column is not None]
        for column in {*free_columns(table, options), *chosen} - {*columns, *split_columns}:
            heading = table.headings[column]
            new = Candidate(f"group_column={heading!r}", column in chosen, heading, {})
            values = candidates.setdefault(f"the column {table.choices([column])}", new).values
            cells = ((image, row[column]) for row, image in zip(table.rows, images, strict=True) if image)
            values.update((image, cell) for image, cell in cells if cell.lower() not in MISSING_VALUES)
        missing += _add_labels(labels, table, columns, images, options) if columns else []
    # Rows without images are harmless, and so are images without rows. Many of both are a failure to match them.
    unlabelled = [file for file in files if file not in labels and marks.of_file.get(file) != "test"]
    if min(len(missing), len(unlabelled)) > _MAX_UNMATCHED_SHARE * len(labels):
        raise ValueError(
            f"{len(missing):,} rows, such as {missing[0]}, name no image, and {len(unlabelled):,} images, such as "
            f"{unlabelled[0]}, have no row. Write the images' names or paths in those rows, or delete the rows."
        )
    for name in missing:
        log.skip(name, "in the table, but there is no such image.")
    return candidates


def _label_columns(tables: Sequence[Table], options: SourceOptions, log: Log) -> dict[Table, list[int]]:
    """A further table has the first one's column, if it can. A table of test images may have none."""
    if not tables:
        return {}
    first, *others = tables
    columns_of = {first: (chosen := label_columns(first, options))}
    for table in others:
        if len(chosen) == 1 and (column := table.find(first.headings[chosen[0]])) is not None:
            columns_of[table] = [column]
        else:
            columns_of[table] = (evident_label_columns if is_for_testing(table) else label_columns)(table, options)
    kind = "column" if len(chosen) == 1 else "one-hot columns"
    log.conclude(f"Classes: the {kind} {first.choices(chosen)} of {listed(tables)}.")
    return columns_of


def _add_labels(
    labels: dict[Path, str], table: Table, columns: list[int], images: Sequence[Path | None], options: SourceOptions
) -> list[str]:
    """Add a table's labels to `labels`. Returns the names in those of its rows that have no image."""
    missing = []
    for row, image, text in zip(table.rows, images, labels_in(table, columns, options), strict=True):
        if text is None or not row[table.file_column]:
            continue
        label = sys.intern(class_name(text))
        if image is None:
            missing.append(row[table.file_column])
        elif labels.setdefault(image, label) != label:
            raise several_labels(image, [labels[image], label], table)
    return missing


def _levels_as_candidates(tree: Tree, options: SourceOptions) -> dict[str, Candidate]:
    depth, candidates = max(map(len, tree.folders)), {}
    if (options.group_level or 0) > depth or options.group_level in range(1, len(tree.shared) + 1):
        raise ValueError(f"The images in {tree.root} do not differ at group_level={options.group_level}. Correct it.")
    for level in range(len(tree.shared) + 1, depth + 1):
        paths = {folder: folder[:level] for folder in tree.folders if len(folder) >= level}
        names = {
            folder: path[-1] for folder, path in paths.items() if path not in tree.splits and path not in tree.classes
        }
        values = {file: names[folder] for file, folder in tree.folder_of.items() if folder in names}
        if level == options.group_level and not values:
            raise ValueError(f"The folders at group_level={level} are classes or splits. Correct it.")
        candidates[f"the folders at level {level}"] = Candidate(
            f"group_level={level}", level == options.group_level, "", values
        )
    return candidates
