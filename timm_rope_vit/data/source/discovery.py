"""Find the tables that speak of a source's images, whether or not the user named them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ...system.shell import join
from .columns import has_evident_labels, may_hold_labels, one_hot_columns
from .naming import ImageIndex
from .reading import Reading, listed
from .sheets import TABLE_SUFFIXES, UnreadableTableError
from .split_names import split_named
from .table import Table, UnrelatedTableError, read_tables

_LIST_SUFFIXES = (".txt", ".lst", ".list", ".json", "")
_OWN_LABELS = ("metadata", "_classes")  # what the Hugging Face Hub and Roboflow call the table of a folder's labels


def find_tables(
    source: Path, images: Sequence[Path], other_files: Sequence[Path], reading: Reading
) -> tuple[list[Table], list[Table]]:
    """The tables that give the labels, and the source's other tables, which may still mark splits or groups."""
    given = {file.resolve(): file for file in reading.tables}
    found = [file for file in other_files if _may_be_table(file) and file.resolve() not in given]
    if not given and not found:
        return [], []
    index = ImageIndex(source, images)
    with_labels = [table for file in given.values() for table in read_tables(file, index, reading.file_column)]
    others = []
    for file in found:
        try:
            tables = read_tables(file, index, None if given else reading.file_column)
        except UnreadableTableError as error:
            matters = split_named(file.stem) == "test" or file.stem in _OWN_LABELS
            if matters and not isinstance(error, UnrelatedTableError):
                raise ValueError(f"{error} If it does not apply, move it out of the source.") from error
        else:
            others += [table for table in tables if _is_about_the_images(table, len(images))]
    if not given and reading.class_level is None:
        own = [table for table in others if table.file.stem in _OWN_LABELS]
        if reading.label_column or any(map(has_evident_labels, own)):
            with_labels, others = own, [table for table in others if table.file.stem not in _OWN_LABELS]
    return sorted(with_labels, key=_is_for_testing), others


def flags_for_labels(tables: Sequence[Table], unread: Sequence[Path]) -> str | None:
    """The flags that would take the labels from the largest of these tables, and from those of its form.

    Without any, a table among the `unread` files is worth a try, which tells the user what is wrong with it.
    """
    tables = [table for table in tables if may_hold_labels(table)]
    if not tables:
        return next((join(["--labels", file]) for file in unread if file.suffix.lower() in TABLE_SUFFIXES), None)
    largest = max(tables, key=lambda table: (not _is_for_testing(table), sum(map(bool, table.images))))
    files = dict.fromkeys(table.file for table in tables if table.headings == largest.headings)
    return join(word for file in files for word in ("--labels", file))


def check_agrees_with_folders(table: Table, labels: Mapping[Path, str], remedy: str) -> None:
    """Stop if a table of most images seems to hold other classes than the folders do, as beside part_1/ and part_2/."""
    classes = [labels.get(images[0]) if len(images) == 1 else None for images in table.images if images]
    candidates: list[Sequence[object]] = [table.values(column) for column in may_hold_labels(table)]
    if one_hot := one_hot_columns(table):
        candidates.append(list(zip(*map(table.values, one_hot), strict=True)))
    if not candidates or 2 * sum(map(bool, classes)) < len(labels):
        return
    for values in candidates:
        pairs = {(name, value) for name, value in zip(classes, values, strict=True) if name}
        if len(pairs) == len({name for name, _ in pairs}):
            return
    raise ValueError(f"No column of {table} agrees with the folders {listed(sorted(set(labels.values())))}. {remedy}")


def _may_be_table(file: Path) -> bool:
    is_list_of_a_split = file.suffix.lower() in _LIST_SUFFIXES and bool(
        split_named(file.stem) or "split" in file.stem.lower()
    )
    return (file.suffix.lower() in TABLE_SUFFIXES or is_list_of_a_split) and file.is_file() and file.stat().st_size > 0


def _is_about_the_images(table: Table, count: int) -> bool:
    """A column of numbers may match a few numbered images by chance."""
    names = table.values(table.file_column)
    return bool(split_named(table.name)) or not all(map(str.isdecimal, names)) or 2 * len(names) > count


def _is_for_testing(table: Table) -> bool:
    return split_named(table.name) == "test"
