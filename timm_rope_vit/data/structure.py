"""Read from a download's folders which are wrappers, which are splits and which are classes."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from .finding import Skip

Folder = tuple[str, ...]  # the names from the source down

# Structure shows that folders are splits. Names only say which is which.
_SPLIT_WORDS = {"train": "train", "test": "test", "validation": "val|valid|validation|eval|evaluation|dev"}
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")


class Labelled(NamedTuple):
    file: Path
    split: str  # where the source has it; an unsplit source is all "train"
    label: str


class Tree:
    """The folders of `source` that lead to images."""

    def __init__(self, source: Path, files: Iterable[Path]) -> None:
        self.source = source
        self._with_images = set(map(self.folder_of, files))
        self._children: defaultdict[Folder, set[str]] = defaultdict(set)
        for folder in self._with_images:
            for depth, name in enumerate(folder):
                self._children[folder[:depth]].add(name)

    def folder_of(self, file: Path) -> Folder:
        return file.parts[len(self.source.parts) : -1]

    def children(self, folder: Folder) -> list[Folder]:
        return [(*folder, name) for name in sorted(self._children[folder])]

    def unwrapped(self, folder: Folder = ()) -> Folder:
        """Past the lone folders that archives add."""
        chain = [folder]
        while len(children := self.children(chain[-1])) == 1:
            chain += children
        if children:
            return chain[-1]
        return next((outer for outer, inner in pairwise(chain) if inner in self._with_images), folder)  # one class

    def names_in(self, folder: Folder) -> set[str]:
        """The classes of `folder`, if it is a split."""
        return self._children[self.unwrapped(folder)]

    def splits(self, train: str | None = None) -> dict[Folder, str]:
        """Folder -> "train", "validation" or "test". It is empty unless structure and names agree that they are."""
        folders = self.children(self.unwrapped())
        named = {folder: split for folder in folders if (split := split_named(folder[-1]))}
        if train is not None:
            named = {folder: split for folder, split in named.items() if split != "train"}
            named[self._find(train, folders)] = "train"
        classes = {name for folder, split in named.items() if split == "train" for name in self.names_in(folder)}
        alike = [folder for folder in folders if folder not in named and classes & self.names_in(folder)]
        if len(alike) == 1 and "validation" not in named.values():
            named[alike[0]] = "validation"
        is_evident = any(map(self.names_in, named)) and (len(named) > 1 or len(alike) > 1)
        return named if is_evident or train is not None else {}

    def _find(self, name: str, folders: Sequence[Folder]) -> Folder:
        for folder in folders:
            if folder[-1] == Path(name).name:
                return folder
        raise ValueError(f"--train must be one of the folders {_listed(folder[-1] for folder in folders)}.")


def split_named(name: str) -> str | None:
    """The split that a name such as `seg_train`, `TrainingSet` or `val2017` speaks of."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    for split, stems in _SPLIT_WORDS.items():
        if re.search(rf"(?<![a-z])({stems})(ing)?(set|data|images)?(?![a-z])", words):
            return split
    return None


def label_by_folders(
    source: Path, files: Sequence[Path], skip: Skip, train: str | None = None, class_level: int | None = None
) -> Iterator[Labelled]:
    """Each file with its split and class. Folders within a class belong to it, whereas train.py makes them classes."""
    tree = Tree(source, files)
    top = tree.unwrapped()
    splits = tree.splits(train) if class_level is None or class_level > len(top) + 1 else {}
    if "train" not in splits.values():  # nothing to keep apart from, so they are divided anew
        splits = dict.fromkeys(splits or [()], "train")
    levels = {folder: class_level or len(tree.unwrapped(folder)) + 1 for folder in splits}
    if class_level is None:
        for folder in (folder for folder, split in splits.items() if split == "train"):
            _check_one_reading(tree, tree.unwrapped(folder), may_be_splits=not folder)

    for file in files:
        folder = tree.folder_of(file)
        root = () if () in splits else folder[: len(top) + 1]
        if root not in splits or len(folder) < levels[root] or not folder[levels[root] - 1].strip():
            skip(file, "not in the folder of a class.")
        else:
            yield Labelled(file, splits[root], folder[levels[root] - 1])


def _check_one_reading(tree: Tree, parent: Folder, may_be_splits: bool) -> None:
    """Stop unless the folders in `parent` can only be classes."""
    folders, place, level = tree.children(parent), tree.source.joinpath(*parent), len(parent) + 1
    tables = _tables_above(tree.source, parent)
    with_table = f"--labels {shlex.quote(str(tables[0])) if tables else 'FILE'} if a table has the labels"
    if len(folders) < 2 and tables:
        raise ValueError(f"The images in {place} are not in a folder per class. Pass {with_table}.")

    named = {split_named(folder[-1]): folder for folder in folders}
    uses = Counter(name for folder in folders for name in tree.names_in(folder))
    repeated = sorted(name for name, count in uses.items() if count > 1)
    if len(repeated) > 1 and "train" not in map(split_named, repeated):  # cat/train and dog/train leave no doubt
        inner, holder = repeated, next(folder for folder in folders if repeated[0] in tree.names_in(folder))
    elif may_be_splits and "train" in named and len(tree.names_in(named["train"])) > 1:
        inner, holder = sorted(tree.names_in(named["train"])), named["train"]
    elif may_be_splits and "train" in named and _looks_split(set(named), tables):
        inner, holder = [], named["train"]
    else:
        return

    readings = [f"--class-level {level} if the classes are {_listed(folder[-1] for folder in folders)}"]
    if inner:
        readings.append(f"--class-level {len(tree.unwrapped(holder)) + 1} if they are {_listed(inner)}")
    if inner and may_be_splits:
        readings.append(f"--train {shlex.quote(holder[-1])} if they are those, and only that folder is for training")
    if tables or not inner:
        readings.append(with_table)
    raise ValueError(f"The folders in {place} have more than one reading. Pass {'; or '.join(readings)}.")


def _looks_split(named: set[str | None], tables: Sequence[Path]) -> bool:
    """Whether a folder of loose images called "train" is something other than a class of trains."""
    return bool(named & {"validation", "test"}) or any(split_named(table.stem) for table in tables)


def _tables_above(source: Path, folder: Folder) -> list[Path]:
    """The tables that lie on the way down to `folder`, that of the training images first."""
    places = (source.joinpath(*folder[:depth]) for depth in range(len(folder) + 1))
    tables = sorted(path for place in places for path in place.iterdir() if path.suffix.lower() in _TABLE_SUFFIXES)
    return sorted(tables, key=lambda table: split_named(table.stem) != "train")


def _listed(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:5]) + ", ..." * (len(names) > 5)
