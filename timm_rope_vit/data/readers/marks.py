"""Gather every mark of an image's split: by a folder, a table, a column, a pattern or its own name."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ...system.wording import listed
from .columns import split_columns, splits_of_values
from .folders import Tree
from .options import Log, SourceOptions
from .split_names import SplitNames, split_mentioned, split_named, strictest
from .tables import Table

_PURPOSES = {"train": "training", "validation": "validation", "test": "testing"}


class Marks:
    """`of_file` holds the strictest mark of each image that has any."""

    def __init__(self, names: SplitNames, options: SourceOptions, log: Log) -> None:
        self.names, self._options, self._log = names, options, log
        self._listed_for_training: set[Path] = set()
        self._by_folder: dict[Path, str] = {}
        self.of_file: dict[Path, str] = {}

    def add_folders(self, tree: Tree, photo_of: Mapping[Path, Path] | None = None, with_shared: bool = False) -> None:
        """A tree of masks marks their photos. A folder that holds everything may be the project's, so it comes last."""
        splits = {folder: tree.split_of(folder, 0 if with_shared else len(tree.shared)) for folder in tree.folders}
        for file, folder in tree.folder_of.items():
            self._mark(photo_of[file] if photo_of else file, splits[folder])
        self._by_folder = dict(self.of_file)
        for split, purpose in _PURPOSES.items():
            if places := sorted("/".join(folder) for folder, mark in splits.items() if mark == split):
                self._log.conclude(f"Split: the images in {listed(places)} are for {purpose}.")

    def add_pattern(self, values: Mapping[Path, str]) -> None:
        splits = splits_of_values(set(values.values()), self.names, "The pattern's group split")
        for file, value in values.items():
            self._mark(file, splits[value])
        self._log.conclude("Split: the pattern.")

    def add_table(self, table: Table, own: str | None, used: Sequence[int]) -> tuple[list[Path | None], list[int]]:
        """Note the marks of a table whose name speaks of the split `own`. `used` are its columns of labels.

        Returns each row's image, which may depend on the row's split, and the columns that marked splits.
        """
        columns = split_columns(table, used, self.names, self._options)
        if own:
            self._log.conclude(f"Split: the images of {table} are for {_PURPOSES[own]}.")
        if columns:
            self._log.conclude(f"Split: the column {table.choices(columns)} of {table}.")
        files: list[Path | None] = []
        for row, candidates in zip(table.rows, table.images, strict=True):
            marks = [splits[row[column]] for column, splits in columns.items()] if candidates else []
            mark = strictest([own, *marks])
            candidates = _narrowed(candidates, row[table.file_column], mark, own, self._by_folder)
            if len(candidates) > 1 and (used or mark):
                raise ValueError(
                    f"{row[table.file_column]} in {table} could be {candidates[0]} or {candidates[1]}. "
                    "Give the folder of the table's images as the source, or write their paths in the table."
                )
            files.append(file := candidates[0] if len(candidates) == 1 else None)
            if file:
                self._mark(file, mark)
                self._listed_for_training |= {file} if "train" in (marks or [own]) else set()
        return files, list(columns)

    def add_names(self, files: Sequence[Path], labels: Mapping[Path, str]) -> None:
        """`test_07.jpg` is a test image. `covid_test_07.jpg` may be one, as may all images of a class of tests."""
        unmarked = [file for file in files if file not in self.of_file]
        named = [file for file in unmarked if split_mentioned(file.stem) == "test"]
        if not named or len(named) == len(files):
            return
        trained = {labels.get(file) for file in set(files) - set(named) if self.of_file.get(file) != "test"}
        for file in named:
            if not split_named(file.stem) or labels.get(file) not in trained:
                raise ValueError(
                    f"Names such as {file} may mark test images. Pass pattern='(?i)(?P<split>test)' if they do; or "
                    "ignore_names=True if not."
                )
            self._mark(file, "test")
        self._log.conclude(f"Split: the images with names such as {named[0].name} are for testing.")

    def check_one_division(self) -> None:
        contested = sum(self.of_file[file] == "test" for file in self._listed_for_training)
        if 2 * contested > len(self._listed_for_training):
            raise ValueError(
                f"Most training images are also marked for testing. {' '.join(self._log.conclusions)} Choose one "
                "division with `split_column`, or move the other divisions' tables out of the source."
            )

    def _mark(self, file: Path, split: str | None) -> None:
        if strict := strictest([self.of_file.get(file), split]):
            self.of_file[file] = strict


def _narrowed(
    candidates: list[Path], name: str, mark: str | None, own: str | None, by_folder: Mapping[Path, str]
) -> list[Path]:
    """Choose between train/1.jpg and test/1.jpg by the row's split."""

    def marked_for(*splits: str) -> list[Path]:
        return [file for file in candidates if by_folder.get(file, "train") in splits]

    if len(candidates) > 2 * len(_PURPOSES):  # no split can settle this, and each row would cost as many steps
        return candidates
    if len(candidates) > 1:
        candidates = marked_for(mark or "train") or marked_for("train") or candidates
    is_bare = "/" not in name and "\\" not in name
    if is_bare and own and mark != "test":  # the 1.jpg of train.csv is missing, and test/1.jpg is another
        candidates = marked_for("train", "validation")
    return candidates
