"""Read from a table's columns which hold the class and which the split."""

import re
from collections import Counter
from collections.abc import Sequence

from ...system.shell import join
from .naming import has_image_suffix
from .reading import Reading, listed
from .sheets import MISSING_VALUES
from .split_names import split_named
from .structure import UNIT_WORDS
from .table import Table

_LABEL_HEADING = re.compile(r"(label|class|category|target|choice)(s|es)?", re.IGNORECASE)
_SPLIT_HEADING = re.compile(
    r"(.*[\W_])?(split|subset|(data)?set|partition|k?fold|usage)([\W_]?\d*|[\W_].*)", re.IGNORECASE
)
_FLAG_HEADING = re.compile(r"((is|in|for)[\W_]?)?[a-z]+([\W_]?(set|image))?", re.IGNORECASE)  # is_test, in_train_set
_TRUE = re.compile(r"1([.,]0*)?(e\+0+)?|true|yes|x", re.IGNORECASE)
_FALSE = re.compile(r"0([.,]0*)?(e\+0+)?|false|no|", re.IGNORECASE)
_NO_LABEL = MISSING_VALUES | {"unlabeled", "unlabelled"}
_MAX_SPLIT_NAMES = 10


def may_hold_labels(table: Table) -> list[int]:
    """The columns whose values both differ and repeat, and are no splits."""
    columns = [column for column in range(len(table.headings)) if column != table.file_column]
    columns = [column for column in columns if not _is_evident_split(table, column)]
    return [column for column in columns if 1 < len(set(values := table.values(column))) < len(values)]


def has_evident_labels(table: Table) -> bool:
    return any(map(_LABEL_HEADING.fullmatch, table.headings)) or bool(one_hot_columns(table))


def label_columns(table: Table, reading: Reading) -> list[int]:
    """The one column of classes, or the several of a one-hot table."""
    if reading.label_column:
        return [column_named(table, reading.label_column, "--label-column")]
    named = (reading.split_column, *reading.group_columns, *reading.ignored_columns)
    used = {table.file_column, *(table.find(name) for name in named if name)}
    free = [column for column in range(len(table.headings)) if column not in used]
    by_heading = [column for column in free if _LABEL_HEADING.fullmatch(table.headings[column])]
    if len(by_heading) == 1:
        return by_heading

    _check_no_stray_cell(table, free)
    one_hot = [column for column in one_hot_columns(table) if column in free]
    others = [column for column in free if any(table.values(column)) and not _is_evident_split(table, column)]
    others = [
        column for column in others if not re.fullmatch(rf"({UNIT_WORDS})[\W_]?id", table.headings[column].lower())
    ]
    repeating = [column for column in may_hold_labels(table) if column in others]
    if one_hot and (set(repeating) <= set(one_hot) or set(_ticks_per_row(table, one_hot)) == {1}):
        return one_hot
    for candidates in (others, repeating):
        if len(candidates) == 1:
            return candidates
    if not others:
        raise ValueError(f"{table} has no column of classes. If the folders are the classes, leave out --labels.")
    raise ValueError(
        f"Several columns of {table} may hold the classes. Pass --label-column with one of {table.choices(others)}."
    )


def columns_like(table: Table, first: Table, chosen: list[int], reading: Reading) -> list[int]:
    """The columns of classes in a further table, given those `chosen` in the first. A test table may lack them."""
    if len(chosen) > 1:
        return one_hot_columns(table)
    if (column := table.find(first.headings[chosen[0]])) is not None:
        return [column]
    return label_columns(table, reading) if has_evident_labels(table) or split_named(table.name) != "test" else []


def one_hot_columns(table: Table) -> list[int]:
    """Two or more columns of 0 and 1 with a heading. One called `train` is a class only if it excludes the others."""
    columns = [
        column
        for column in range(len(table.headings))
        if column != table.file_column and _is_boolean(table.values(column))
        if any(table.values(column)) or not table.headings[column].isdecimal()
    ]
    classes = [column for column in columns if not _split_of_flag(table.headings[column])]
    if classes and max(_ticks_per_row(table, columns), default=0) == 1:
        classes = columns
    return classes if len(classes) > 1 else []


def labels_in(table: Table, columns: list[int], reading: Reading) -> list[str | None]:
    """Each row's class. It stops at a table that gives an image several."""
    headings = [table.headings[column] for column in columns]
    if len(columns) > 1:
        ticked = [[name for name, i in zip(headings, columns, strict=True) if _is_true(row[i])] for row in table.rows]
        for row, names, images in zip(table.rows, ticked, table.images, strict=True):
            if images and len(names) > 1:
                raise several_labels(row[table.file_column], names, table)
        labels = [names[0] if names else "" for names in ticked]
    elif columns[0] in one_hot_columns(table) and not _LABEL_HEADING.fullmatch(headings[0]):  # one against the rest
        name_of = {True: headings[0], False: f"not {headings[0]}"}
        labels = [row[columns[0]] and name_of[_is_true(row[columns[0]])] for row in table.rows]
    else:
        labels = [row[columns[0]] for row in table.rows]
        _check_one_label_per_cell(table, columns[0])
        _check_no_second_label_column(table, columns[0], reading)
    return [None if label.lower() in _NO_LABEL else label for label in labels]


def several_labels(image: object, labels: Sequence[str], table: Table, remedy: str = "") -> ValueError:
    return ValueError(
        f"{table} gives {image} several labels ({listed(labels)}), but prepare does not make multi-label data sets. "
        f"Keep one label for each image{remedy}."
    )


def split_columns(table: Table, used: Sequence[int], reading: Reading) -> dict[int, dict[str, str | None]]:
    """Each column that marks splits, with the split of each of its values. It stops at one that may."""
    if reading.split_column:
        column = table.find(reading.split_column)
        return {} if column is None else {column: _splits_in(table, column, reading)}
    taken = {table.file_column, *used, *map(table.find, (*reading.group_columns, *reading.ignored_columns))}
    free = [column for column in range(len(table.headings)) if column not in taken]
    evident = [column for column in free if _is_evident_split(table, column)]
    if not evident and (doubtful := [column for column in free if _may_be_split(table, column)]):
        heading = table.headings[doubtful[0]]
        raise ValueError(
            f"The column {heading!r} of {table} may mark splits. If it does, pass {join(['--split-column', heading])} "
            f"--test VALUE, with the one of {listed(sorted(set(table.values(doubtful[0]))))} that test images have. "
            f"If not, pass {join(['--ignore-column', heading])}."
        )
    return {column: _splits_in(table, column, reading, is_alone=len(evident) == 1) for column in evident}


def column_named(table: Table, name: str, flag: str) -> int:
    if (column := table.find(name)) is None:
        choices = table.choices(range(len(table.headings)))
        raise ValueError(f"{flag} {name} is not one column of {table}. Choose from {choices}.")
    return column


def _splits_in(table: Table, column: int, reading: Reading, is_alone: bool = True) -> dict[str, str | None]:
    heading, values = table.headings[column], sorted(set(table.values(column)))
    splits: dict[str, str | None] = {**reading.split_names.among(filter(None, values))}
    if not splits and _is_boolean(values) and (split := _split_of_flag(heading)):
        if_false = "test" if split == "train" and is_alone else None
        splits = {value: split if _is_true(value) else if_false for value in values}
    if not splits:
        raise ValueError(
            f"The column {heading!r} of {table} does not say which split is which. Pass --test VALUE with the one of "
            f"{listed(values)} that test images have, or --train VALUE."
        )
    rest = reading.split_names.of_the_rest(filter(None, splits.values()))
    if_blank = rest if set(splits.values()) == {"train"} else None
    return {value: rest if value else if_blank for value in values} | splits


def _is_evident_split(table: Table, column: int) -> bool:
    heading, values = table.headings[column], table.values(column)
    if _is_boolean(values) and (split := _split_of_flag(heading)):
        return split == "train" or 2 * sum(map(_is_true, values)) <= len(values)  # most rows may be merely "valid"
    names = set(values) - {""}
    named = [name for name in names if split_named(name)] if len(names) <= _MAX_SPLIT_NAMES else []
    return bool(named) and (len(named) == len(names) or bool(_SPLIT_HEADING.fullmatch(heading)))


def _may_be_split(table: Table, column: int) -> bool:
    heading, names = table.headings[column], set(table.values(column))
    if not 1 < len(names) <= _MAX_SPLIT_NAMES + 1 or _LABEL_HEADING.fullmatch(heading):
        return False
    return bool(_SPLIT_HEADING.fullmatch(heading) or split_named(heading) or "test" in map(split_named, names))


def _split_of_flag(heading: str) -> str | None:
    return split_named(heading) if _FLAG_HEADING.fullmatch(heading) else None


def _is_true(cell: str) -> bool:
    return bool(_TRUE.fullmatch(cell))


def _is_boolean(cells: Sequence[str]) -> bool:
    return all(_TRUE.fullmatch(cell) or _FALSE.fullmatch(cell) for cell in set(cells))


def _ticks_per_row(table: Table, columns: list[int]) -> list[int]:
    return [sum(map(_is_true, cells)) for cells in zip(*map(table.values, columns), strict=True)]


def _check_no_stray_cell(table: Table, columns: list[int]) -> None:
    """One odd cell would hide that a table is one-hot, and its columns would each give the classes 0 and 1."""
    strays = [[cell for cell in table.values(column) if not _is_boolean([cell])] for column in columns]
    few = len(table.values(table.file_column)) / 10
    if len(columns) > 1 and all(len(cells) <= few for cells in strays):
        for column, cells in zip(columns, strays, strict=True):
            if cells:
                raise ValueError(
                    f"{table} is one-hot, but its column {table.choices([column])} holds {cells[0]!r}. Write 0 or 1."
                )


def _check_one_label_per_cell(table: Table, column: int) -> None:
    """One class may be "hot dog". But "cat dog" is two beside "cat" and "dog", as are words that combine freely."""
    image_of = dict(zip(table.values(column), table.values(table.file_column), strict=True))
    words_of = {label: re.split(r"[\s,/+&]+", label) for label in image_of}
    uses = Counter(word for words in words_of.values() for word in words)
    are_tags = len(image_of) > len(uses) and len(set(map(len, words_of.values()))) > 1
    for label, words in words_of.items():
        if "\n" in label.replace("\r", "\n") and any(map(has_image_suffix, re.split(r"[\s,;|]+", label))):
            raise ValueError(f"In {table}, the label of {image_of[label]} runs on. Close its quotation mark.")
        items = re.split(r"\s*,\s*", label)
        is_list = re.search(r"\w\s*[;|]\s*\w|\[.*,.*\]", label)
        repeats_a_class = len(items) > 1 and any(item in image_of for item in items)
        combines_classes = len(words) > 1 and (are_tags or all(word in image_of for word in words))
        if is_list or repeats_a_class or combines_classes:
            raise several_labels(image_of[label], [label], table, ". If that is one, join its words with _")


def _check_no_second_label_column(table: Table, column: int, reading: Reading) -> None:
    labels = table.values(column)
    classes = set(labels)
    if _is_boolean(labels) or all(map(str.isdecimal, classes)):  # any other column of numbers would seem to be one
        return
    for other in set(range(len(table.headings))) - {column, *map(table.find, reading.ignored_columns)}:
        cells = table.values(other)
        if len(set(cells) & classes - {""}) * 2 > len(set(cells) - {""}):
            for image, *pair in zip(table.values(table.file_column), labels, cells, strict=True):
                if pair[1] not in ("", pair[0]):
                    flag = join(["--ignore-column", table.headings[other]])
                    raise several_labels(image, pair, table, f", or pass {flag} if the second is no label")
