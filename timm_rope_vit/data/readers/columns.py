"""Read from a table's columns which hold the class and which the split."""

import re
from collections.abc import Collection, Sequence

from ...system.wording import listed
from .groups import heads_groups
from .image_index import has_image_suffix
from .options import SourceOptions
from .sheets import MISSING_VALUES
from .split_names import SplitNames, split_mentioned, split_named
from .tables import Table

_LABEL_HEADING = re.compile(r"(label|class|category|target|choice)(s|es)?", re.IGNORECASE)
_SPLIT_HEADING = re.compile(
    r"(.*[\W_])?(split|subset|(data)?set|partition|k?fold|usage)([\W_]?\d*|[\W_].*)", re.IGNORECASE
)
_TRUE = re.compile(r"1([.,]0*)?(e\+0+)?|true|yes|x", re.IGNORECASE)
_FALSE = re.compile(r"0([.,]0*)?(e\+0+)?|false|no|", re.IGNORECASE)
_NO_LABEL = MISSING_VALUES | {"unlabeled", "unlabelled"}
_MAX_SPLIT_NAMES = 10


def free_columns(table: Table, options: SourceOptions) -> list[int]:
    """Those that neither name the images nor have a flag of their own."""
    named = (options.split_column, *options.group_column, *options.ignore_column)
    taken = {table.file_column, *(table.find(name) for name in named if name)}
    return [column for column in range(len(table.headings)) if column not in taken]


def may_hold_labels(table: Table, options: SourceOptions) -> list[int]:
    """The columns whose values both differ and repeat, and are neither splits nor groups."""
    columns = [column for column in free_columns(table, options) if not heads_groups(table.headings[column])]
    columns = [column for column in columns if not _is_split(table, column)]
    return [column for column in columns if 1 < len(set(values := table.values(column))) < len(values)]


def evident_label_columns(table: Table, options: SourceOptions) -> list[int]:
    """The one with a heading such as `label`, or those of a one-hot table."""
    free = free_columns(table, options)
    by_heading = [column for column in free if _LABEL_HEADING.fullmatch(table.headings[column])]
    if len(by_heading) == 1:
        return by_heading
    one_hot = _one_hot_columns(table, free)
    is_whole = set(may_hold_labels(table, options)) <= set(one_hot) or set(_ticks_per_row(table, one_hot)) == {1}
    return one_hot if is_whole else []


def label_columns(table: Table, options: SourceOptions) -> list[int]:
    """The one column of classes, or the several of a one-hot table."""
    if options.label_column:
        return [table.column_named(options.label_column, "label_column")]
    free = free_columns(table, options)
    _check_no_stray_cell(table, free)
    candidates = may_hold_labels(table, options)
    others = [column for column in free if any(table.values(column)) and not _is_split(table, column)]
    if evident := evident_label_columns(table, options):
        return evident
    if len(candidates or others) == 1:
        return candidates or others
    if not others:
        raise ValueError(f"{table} has no column of classes. If the folders are the classes, leave out `labels`.")
    raise ValueError(
        f"Several columns of {table} may hold the classes. Pass `label_column` with one of {table.choices(others)}."
    )


def labels_in(table: Table, columns: list[int], options: SourceOptions) -> list[str | None]:
    """Each row's class. It stops at a table that gives an image several."""
    headings = [table.headings[column] for column in columns]
    if len(columns) > 1:
        ticked = [[name for name, i in zip(headings, columns, strict=True) if _is_true(row[i])] for row in table.rows]
        labels = [names[0] if names else "" for names in ticked]
        for row, names, images in zip(table.rows, ticked, table.images, strict=True):
            if images and len(names) > 1:
                raise several_labels(row[table.file_column], names, table)
    elif columns[0] in _one_hot_columns(table, free_columns(table, options)) and not _LABEL_HEADING.match(headings[0]):
        name_of = {True: headings[0], False: f"not {headings[0]}"}  # one against the rest
        labels = [row[columns[0]] and name_of[_is_true(row[columns[0]])] for row in table.rows]
    else:
        labels = [row[columns[0]] for row in table.rows]
        _check_one_label_per_cell(table, columns[0], trusts_words=bool(options.label_column))
    return [None if label.lower() in _NO_LABEL else label for label in labels]


def several_labels(image: object, labels: Sequence[str], table: object, remedy: str = "") -> ValueError:
    return ValueError(
        f"{table} gives {image} several labels ({listed(labels)}), but prepare does not make multi-label data sets. "
        f"Keep one label for each image{remedy}."
    )


def split_columns(
    table: Table, used: Sequence[int], names: SplitNames, options: SourceOptions
) -> dict[int, dict[str, str | None]]:
    """Each column that marks splits, with the split of each of its values. It stops at one that may."""
    if options.split_column:
        column = table.find(options.split_column)
        return {} if column is None else {column: _splits_in(table, column, names, is_alone=True)}
    free = [column for column in free_columns(table, options) if column not in used]
    evident = [column for column in free if _is_split(table, column)]
    for column in () if evident else free:
        heading, values = table.headings[column], sorted(set(table.values(column)))
        is_hinted = (
            _SPLIT_HEADING.fullmatch(heading) or split_mentioned(heading) or "test" in map(split_mentioned, values[:99])
        )
        if is_hinted and 1 < len(values) <= _MAX_SPLIT_NAMES + 1 and not _LABEL_HEADING.fullmatch(heading):
            raise ValueError(
                f"The column {heading!r} of {table} may mark splits. If it does, pass split_column={heading!r}, "
                f"test=VALUE with the one of {listed(values)} that test images have. "
                f"If not, pass ignore_column={heading!r}."
            )
    return {column: _splits_in(table, column, names, is_alone=len(evident) == 1) for column in evident}


def splits_of_values(values: Collection[str], names: SplitNames, place: str) -> dict[str, str | None]:
    """A value that names no split is for training if another is for testing, and none for training."""
    splits = names.among(filter(None, values))
    kinds = set(splits.values())
    if kinds == {"train"} and "" in values:
        splits[""] = "test"
    unknown = sorted(value for value in values if value and value not in splits)
    if unknown and (not kinds or "train" in kinds or "test" in map(split_mentioned, unknown)):
        raise ValueError(
            f"{place} does not say which split is which. Pass test=VALUE for each of {listed(unknown)} that test "
            "images have, or train=VALUE for each that training images have."
        )
    return {value: splits.get(value) for value in values}


def _splits_in(table: Table, column: int, names: SplitNames, is_alone: bool) -> dict[str, str | None]:
    heading, values = table.headings[column], set(table.values(column))
    if _is_boolean(values) and (split := _split_of_flag(heading)) and not values & names.given.keys():
        if_false = "test" if split == "train" and is_alone else None
        return {value: split if _is_true(value) else if_false for value in values}
    return splits_of_values(values, names, f"The column {heading!r} of {table}")


def _is_split(table: Table, column: int) -> bool:
    """Whether it is a flag such as `is_test`, or its values or its heading and some values are those of splits."""
    heading, values = table.headings[column], table.values(column)
    if _is_boolean(values) and (split := _split_of_flag(heading)):
        return split != "validation" or 2 * sum(map(_is_true, values)) <= len(values)  # most rows may be merely "valid"
    names = set(values) - {""}
    named = list(filter(split_named, names)) if len(names) <= _MAX_SPLIT_NAMES else []
    return bool(named) and (len(named) == len(names) or bool(_SPLIT_HEADING.fullmatch(heading)))


def _split_of_flag(heading: str) -> str | None:
    return split_named(re.sub(r"^(is|in|for)[\W_]?", "", heading, flags=re.IGNORECASE))


def _one_hot_columns(table: Table, free: list[int]) -> list[int]:
    """Two or more columns of 0 and 1 with a heading. One called `train` is a class only if it excludes the others."""
    columns = [column for column in free if _is_boolean(table.values(column))]
    columns = [column for column in columns if any(table.values(column)) or not table.headings[column].isdecimal()]
    classes = [column for column in columns if not _split_of_flag(table.headings[column])]
    if classes and max(_ticks_per_row(table, columns), default=0) == 1:
        classes = columns
    return classes if len(classes) > 1 else []


def _is_true(cell: str) -> bool:
    return bool(_TRUE.fullmatch(cell))


def _is_boolean(cells: Collection[str]) -> bool:
    return all(_TRUE.fullmatch(cell) or _FALSE.fullmatch(cell) for cell in set(cells))


def _ticks_per_row(table: Table, columns: list[int]) -> list[int]:
    return [sum(map(_is_true, cells)) for cells in zip(*map(table.values, columns), strict=True)]


def _check_no_stray_cell(table: Table, columns: list[int]) -> None:
    """One odd cell would hide that a table is one-hot, and its columns would each give the classes 0 and 1."""
    strays = {column: [cell for cell in table.values(column) if not _is_boolean([cell])] for column in columns}
    few = len(table.values(table.file_column)) / 10
    if len(columns) > 1 and all(len(cells) <= few for cells in strays.values()):
        for column in filter(strays.get, columns):
            cell = strays[column][0]
            raise ValueError(
                f"{table} is one-hot, but its column {table.choices([column])} holds {cell!r}. Write 0 or 1."
            )


def _check_one_label_per_cell(table: Table, column: int, trusts_words: bool) -> None:
    """One class may be "rotten apple", but "cat dog" is two beside "cat" and "dog"."""
    image_of = dict(zip(table.values(column), table.values(table.file_column), strict=True))
    for label, image in image_of.items():
        if "\n" in label.replace("\r", "\n") and any(map(has_image_suffix, re.split(r"[\s,;|]+", label))):
            raise ValueError(f"In {table}, the label of {image} runs on. Close its quotation mark.")
        items, words = re.split(r"\s*,\s*", label), re.split(r"[\s,/+&]+", label)
        is_list = re.search(r"\w\s*[;|]\s*\w|\[.*,.*\]", label) or (len(items) > 1 and any(map(image_of.get, items)))
        if is_list or (len(words) > 1 and all(map(image_of.get, words)) and not trusts_words):
            raise several_labels(image, [label], table, ". If that is one, join its words with _")
