"""Read from a download's folders which are wrappers, which are splits and which are classes."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import pairwise, takewhile
from pathlib import Path

from ...system.shell import join
from .reading import Reading, listed
from .split_names import SplitNames, split_named, strictest

Folder = tuple[str, ...]  # the names from the source down

UNIT_WORDS = "patient|lesion|subject|scene|case|person|participant|specimen|slide|video|study|session|group"


def names_a_group(name: str) -> bool:
    """As `patient_07` does."""
    return bool(re.fullmatch(rf"({UNIT_WORDS})[\W_]*\d+", name, re.IGNORECASE))


def shared_depth(folders: Iterable[Folder]) -> int:
    """How many leading names all of these have in common."""
    return len(list(takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False))))


class Tree:
    """The folders of `source` that lead to images."""

    def __init__(self, source: Path, files: Iterable[Path]) -> None:
        self.source = source
        self.sizes = Counter(map(self.folder_of, files))  # of the folders that hold images
        self.shared_depth = shared_depth(self.sizes)
        self._children: defaultdict[Folder, set[str]] = defaultdict(set)
        for folder in self.sizes:
            for depth, name in enumerate(folder):
                self._children[folder[:depth]].add(name)

    def folder_of(self, file: Path) -> Folder:
        return file.parts[len(self.source.parts) : -1]

    def children(self, folder: Folder) -> list[Folder]:
        return [(*folder, name) for name in sorted(self._children[folder])]

    def unwrapped(self, folder: Folder = ()) -> Folder:
        """Past the lone folders that archives add."""
        chain = [folder]
        while len(self._children[chain[-1]]) == 1:
            chain += self.children(chain[-1])
        if self._children[chain[-1]]:
            return chain[-1]
        return next((outer for outer, inner in pairwise(chain) if inner in self.sizes), folder)  # one class

    def names_in(self, folder: Folder) -> set[str]:
        """The classes of `folder`, if it is a split."""
        return self._children[self.unwrapped(folder)]

    def splits(self, names: SplitNames) -> dict[Folder, str]:
        """The top folders that hold the classes of one split each. Structure and names must agree that they do.

        Where classes lie beside a test folder, the folder above them all is the training split.
        """
        top = self.unwrapped()
        named = {(*top, name): split for name, split in names.among(self._children[top]).items()}
        rest = [folder for folder in self.children(top) if folder not in named]
        is_told = any(folder[-1] in (*names.train, *names.test) for folder in named)
        classes = {name for folder in named for name in self.names_in(folder)}
        alike = [folder for folder in rest if classes & self.names_in(folder)]
        if "train" in named.values():
            is_evident = classes and len(named) + len(alike) > 1
            others = dict.fromkeys(alike, names.of_the_rest(named.values()))
        else:
            is_evident = classes and (not rest or len(alike) == 1 or classes & self._children[top])
            holder = alike if len(alike) == 1 else rest
            others = {holder[0] if len(holder) == 1 else top: "train"} if rest else {}
        return named | others if is_evident or is_told else {}

    def marks(
        self, names: SplitNames, class_levels: dict[Folder, int], top_splits: dict[Folder, str]
    ) -> dict[Folder, str | None]:
        """The split of each folder of images, by any name on its path but its class's and those that all share."""
        named = {parent: names.among(children) for parent, children in self._children.items()}
        marks = {}
        for folder in self.sizes:
            depths = (depth for depth in range(self.shared_depth, len(folder)) if depth + 1 != class_levels.get(folder))
            by_name = [named[folder[:depth]].get(folder[depth]) for depth in depths]
            marks[folder] = strictest([top_splits.get(folder), *by_name])
        return marks

    def beside_training(self, names: SplitNames) -> dict[Folder, tuple[str, str]]:
        """Each folder of images under a name that means no split but lies beside one for training; and both names."""
        doubts = {}
        for parent, children in self._children.items():
            splits = names.among(children)
            if trained := sorted(name for name, split in splits.items() if split == "train"):
                doubts |= {(*parent, name): (name, trained[0]) for name in children if name not in splits}
        prefixes = ((folder, folder[:depth]) for folder in self.sizes for depth in range(1, len(folder) + 1))
        return {folder: doubts[prefix] for folder, prefix in prefixes if prefix in doubts}


def read_folders(tree: Tree, reading: Reading, table_flags: str | None) -> tuple[dict[Folder, int], dict[Folder, str]]:
    """For each folder of images in a class, the level of that class; and the split, where the structure shows one.

    `table_flags` would take the labels from the source's own tables. Folders within a class belong to it, whereas
    train.py makes them classes.
    """
    top, given = tree.unwrapped(), reading.class_level
    splits = tree.splits(reading.split_names) if given is None or given > len(top) + 1 else {}
    roots = {root: len(tree.unwrapped(root)) + 1 for root in splits or [top]}
    levels, marks = {}, {}
    members: defaultdict[Folder, list[Folder]] = defaultdict(list)
    for folder in tree.sizes:
        root = folder[: len(top) + 1] if folder[: len(top) + 1] in roots else top
        if root != top:
            marks[folder] = splits[root]
        level = given or roots.get(root)
        if level and len(folder) >= level and folder[level - 1].strip():
            levels[folder] = level
            members[root].append(folder)
    if given is None:
        for root in (root for root in roots if splits.get(root, "train") == "train"):
            _check_one_reading(tree, members[root], roots[root], not splits, reading, table_flags)
    return levels, marks


def _check_one_reading(
    tree: Tree, folders: list[Folder], level: int, may_be_splits: bool, reading: Reading, table_flags: str | None
) -> None:
    """Stop unless the names at `level` of these folders can only be classes."""
    classes = sorted({folder[level - 1] for folder in folders})
    place = tree.source.joinpath(*folders[0][: level - 1]) if folders else tree.source
    with_table = f"{table_flags or '--labels FILE'} if a table has the labels"
    if len(classes) < 2 and table_flags:
        raise ValueError(f"The images in {place} are not in a folder per class. Pass {with_table}.")

    held_out = [name for name in classes if split_named(name) in ("validation", "test")] if may_be_splits else []
    inner = _inner_levels(folders, level, reading)
    may_be_labelled_by_table = table_flags and "train" in map(split_named, classes)
    if not (held_out or inner or may_be_labelled_by_table):
        return
    readings = [f"--class-level {level} if the classes are {listed(classes)}"]
    for depth, names in inner.items():
        readings.append(f"--class-level {depth} if they are {listed(names)}")
    if inner and reading.group_level is None:
        depth = min(inner)
        if len(inner[depth]) <= len(classes):  # the fewer names are the likelier classes
            flags, groups = f"--class-level {depth} --group-level {level}", classes
        else:
            flags, groups = f"--group-level {depth}", inner[depth]
        readings.append(f"{flags} if each of {listed(groups)} is one patient or scene")
    for name in held_out:
        if "train" not in map(split_named, classes):
            readings.append(f"{join(['--test', name])} if that folder is no class, and holds test images")
    if inner and may_be_splits and not held_out:
        sizes: Counter[str] = Counter()
        for folder in folders:
            sizes[folder[level - 1]] += tree.sizes[folder]
        largest = max(classes, key=lambda name: (split_named(name) == "train", sizes[name]))
        readings.append(
            f"{join(['--train', largest])} if that folder holds the classes, and the others are for testing"
        )
    if table_flags or not inner:
        readings.append(with_table)
    raise ValueError(f"The folders in {place} have more than one reading. Pass {'; or '.join(readings)}.")


def _inner_levels(folders: list[Folder], class_level: int, reading: Reading) -> dict[int, list[str]]:
    """The levels within the classes that could be classes themselves, with their names."""
    found: dict[int, list[str]] = {}
    for level in range(class_level + 1, max(map(len, folders), default=0) + 1):
        reaching = [folder for folder in folders if len(folder) >= level and not _is_split(folder[level - 1], reading)]
        pairs = {(folder[class_level - 1], folder[level - 1]) for folder in reaching}
        uses = Counter(name for _, name in pairs)
        if level == reading.group_level or all(map(names_a_group, uses)):
            continue
        divided = [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]
        is_repeated = sum(count > 1 for count in uses.values()) > 1
        is_complete = len(reaching) == len(folders) or bool(found)
        if is_repeated or (divided and is_complete) or "train" in map(split_named, divided):
            found[level] = sorted(uses)
    return found


def _is_split(name: str, reading: Reading) -> bool:
    return bool(reading.split_names.among([name]))
