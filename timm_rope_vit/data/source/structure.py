"""Read from a download's folders which are wrappers and which are splits."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import pairwise, takewhile
from pathlib import Path

from .split_names import SplitNames, strictest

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
        doubts: dict[Folder, tuple[str, str]] = {}
        for parent, children in self._children.items():
            splits = names.among(children)
            if trained := sorted(name for name, split in splits.items() if split == "train"):
                doubts |= {(*parent, name): (name, trained[0]) for name in children if name not in splits}
        prefixes = ((folder, folder[:depth]) for folder in self.sizes for depth in range(1, len(folder) + 1))
        return {folder: doubts[prefix] for folder, prefix in prefixes if prefix in doubts}
