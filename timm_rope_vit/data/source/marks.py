"""Gather every way in which a source marks an image's split: by a folder, a table, a column or its own name."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ...system.shell import join
from .columns import split_columns
from .reading import Reading, listed
from .split_names import split_named, strictest
from .structure import Folder, Tree
from .table import Table

_PURPOSES = {"train": "training", "validation": "validation", "test": "testing"}


class Marks:
    """`of_file` holds the strictest mark of each image that has any."""

    def __init__(
        self, tree: Tree, files: Sequence[Path], of_folder: Mapping[Folder, str | None], reading: Reading
    ) -> None:
        self._tree, self._of_folder, self._reading = tree, of_folder, reading
        self._listed_for_training: set[Path] = set()
        self.of_file = {file: mark for file in files if (mark := of_folder[tree.folder_of(file)])}
        self.conclusions = []
        for split, purpose in _PURPOSES.items():
            if places := sorted("/".join(folder) for folder, mark in of_folder.items() if mark == split):
                self.conclusions.append(f"Split: the images in {listed(places)} are for {purpose}.")

    def add_table(
        self, table: Table, own: str | None, label_columns: Sequence[int]
    ) -> tuple[list[Path | None], list[int]]:
        """Note the marks of a table whose name speaks of the split `own`.

        Returns each row's image, which may depend on the row's split, and the columns that marked splits.
        """
        columns = split_columns(table, label_columns, self._reading)
        numbers = list(columns)
        if own:
            self.conclusions.append(f"Split: the images of {table} are for {_PURPOSES[own]}.")
        if columns:
            self.conclusions.append(f"Split: the column {table.choices(numbers)} of {table}.")
        files: list[Path | None] = []
        for row, candidates in zip(table.rows, table.images, strict=True):
            marks = [splits[row[column]] for column, splits in columns.items()] if candidates else []
            mark = strictest([own, *marks])
            candidates = self._narrowed(candidates, row[table.file_column], mark, own)
            if len(candidates) > 1 and (label_columns or mark):
                raise ValueError(
                    f"{row[table.file_column]} in {table} could be {candidates[0]} or {candidates[1]}. "
                    "Give the folder of the table's images as the source, or write their paths in the table."
                )
            file = candidates[0] if len(candidates) == 1 else None
            files.append(file)
            if file and (strict := strictest([self.of_file.get(file), mark])):
                self.of_file[file] = strict
            if file and "train" in (marks or [own]):
                self._listed_for_training.add(file)
        return files, numbers

    def add_names(self, labels: Mapping[Path, str]) -> None:
        """`test_07.jpg` is a test image if several classes have such names; in one alone, it may show a test tube."""
        unmarked = [file for file in labels if file not in self.of_file]
        named = [file for file in unmarked if split_named(file.stem) == "test"]
        if len({labels[file] for file in named}) > 1 and len(named) < len(unmarked):
            self.of_file |= dict.fromkeys(named, "test")
            self.conclusions.append(f"Split: the images with names such as {named[0].name} are for testing.")

    def check_no_unknown_split(self, labels: Mapping[Path, str]) -> None:
        """Stop at a folder such as `unseen` beside `train`. One with other classes is a class itself, as cars are."""
        doubts = self._tree.beside_training(self._reading.split_names)
        trained = {label for file, label in labels.items() if self.of_file.get(file) == "train"}
        for file, label in labels.items() if doubts else ():
            if file not in self.of_file and label in trained and (names := doubts.get(self._tree.folder_of(file))):
                unknown, training = names
                if_tested, if_not = join(["--test", unknown]), join(["--train", training, "--train", unknown])
                raise ValueError(
                    f"The folder {unknown} lies beside {training}, so it may be a split. "
                    f"Pass {if_tested} if it holds test images; or {if_not} if not."
                )

    def leave_some_for_training(self, labels: Mapping[Path, str]) -> None:
        """Validation images may stand in for training images, but test images never do."""
        said = " ".join(self.conclusions)
        wrappers = next(iter(self._tree.sizes))[: self._tree.shared_depth]
        if not self.of_file and wrappers and self._reading.split_names.among(wrappers).get(wrappers[-1]) == "test":
            raise ValueError(
                f"All images lie in {wrappers[-1]}, and test images are never trained on. "
                f"If they are none, pass {join(['--train', wrappers[-1]])}."
            )
        contested = sum(self.of_file[file] == "test" for file in self._listed_for_training)
        if 2 * contested > len(self._listed_for_training):
            raise ValueError(
                f"Most training images are also marked for testing. {said} Choose one division with --split-column, "
                "or move the other divisions' tables out of the source."
            )
        splits = {self.of_file.get(file, "train") for file in labels}
        if splits == {"test"}:
            raise ValueError(
                f"Every labelled image is a test image. {said} Add the training images' table with --labels, "
                "or pass --train with the folder, table or value that is for training."
            )
        if "validation" in splits and "train" not in splits:
            self.of_file = {file: mark for file, mark in self.of_file.items() if mark == "test"}
            self.conclusions.append("Split: none are for training, so those for validation are divided.")

    def _narrowed(self, candidates: list[Path], name: str, mark: str | None, own: str | None) -> list[Path]:
        """Choose between train/1.jpg and test/1.jpg by the row's split."""

        def in_folders_for(*splits: str) -> list[Path]:
            return [file for file in candidates if (self._of_folder[self._tree.folder_of(file)] or "train") in splits]

        if len(candidates) > 2 * len(_PURPOSES):  # no split can settle this, and each row would cost as many steps
            return candidates
        if len(candidates) > 1:
            candidates = in_folders_for(mark or "train") or in_folders_for("train") or candidates
        is_bare = "/" not in name and "\\" not in name
        if is_bare and own and mark != "test":  # the 1.jpg of train.csv is missing, and test/1.jpg is another
            candidates = in_folders_for("train", "validation")
        return candidates
