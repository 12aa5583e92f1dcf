"""Read classes and splits from folders, or stop and name the flag for each reading."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from ...system.wording import listed
from ..labels import class_name
from ..rows import SPLITS
from .groups import names_a_group
from .options import SourceOptions
from .split_names import SplitNames, split_mentioned, strictest

Folder = tuple[str, ...]  # the names from the root down


class Tree:
    """The folders of `root` that lead to these files, and the splits that their names mark."""

    def __init__(self, root: Path, files: Iterable[Path], names: SplitNames) -> None:
        self.root, self._given = root, names.given
        self.folder_of = {file: file.parts[len(root.parts) : -1] for file in files}
        self.folders = list(dict.fromkeys(self.folder_of.values()))
        self.children: defaultdict[Folder, set[str]] = defaultdict(set)
        for folder in self.folders:
            for depth, name in enumerate(folder):
                self.children[folder[:depth]].add(name)
        self.shared: Folder = ()  # what an archive wraps around everything
        while len(self.children[self.shared]) == 1 and self.shared not in self.folders:
            self.shared += tuple(self.children[self.shared])
        self.splits = {
            (*parent, name): split
            for parent, children in self.children.items()
            for name, split in names.among(children).items()
        }
        self.classes: set[Folder] = set()

    def split_of(self, folder: Folder, from_depth: int = 0) -> str | None:
        """By any name on its path but its class's."""
        paths = (folder[: depth + 1] for depth in range(from_depth, len(folder)))
        return strictest(self.splits.get(path) for path in paths if path not in self.classes)

    def check_no_doubtful_split(self) -> None:
        """Stop at a folder that has the word "test" in its name, or lies beside one for training."""
        for parent, children in self.children.items():
            splits = {name: self.splits.get((*parent, name)) for name in children}
            classes = {name for name in children if (*parent, name) in self.classes}
            trained = sorted(name for name in children - classes if splits[name] == "train")
            for name in sorted(name for name, split in splits.items() if not split):
                is_shared = len(parent) < len(self.shared)
                if trained or (split_mentioned(name) == "test" and not is_shared and name not in classes):
                    others = sorted(children) if len(children) <= 5 else [*trained, name]
                    if_not = [other for other in others if splits.get(other) in (None, "train")]
                    raise ValueError(
                        f"The folder {self.root.joinpath(*parent, name)} may be a split. Pass test={name!r} if it "
                        f"holds test images; or train={if_not!r} if not."
                    )

    def read_classes(self, options: SourceOptions, with_table: str) -> dict[Path, str]:
        """The class of each file in a class's folder. `with_table` tells how a table would give the labels instead."""
        if level := options.class_level:
            class_of = {folder: folder[:level] for folder in self.folders if len(folder) >= level}
        else:
            class_of = self._first_unmarked_folders()
            self._check_one_reading(class_of, options, with_table)
        self.classes = set(class_of.values())
        names = {folder: class_name(own[-1]) for folder, own in class_of.items()}
        return {file: names[folder] for file, folder in self.folder_of.items() if names.get(folder)}

    def _first_unmarked_folders(self) -> dict[Folder, Folder]:
        for path, split in list(self.splits.items()):  # a train, among other vehicles
            siblings = [(*path[:-1], name) for name in self.children[path[:-1]] - {path[-1]}]
            is_class = siblings and len(self.children[path]) < 2 and not any(map(self.splits.get, siblings))
            if is_class and split == "train" and path[-1] not in self._given and not self._lies_in_a_class(path):
                del self.splits[path]

        def class_of(folder: Folder, known: set[str]) -> Folder:
            paths = (folder[: depth + 1] for depth in range(len(folder)))
            unmarked = (path for path in paths if path not in self.splits and not names_a_group(path[-1]))
            return next((path for path in unmarked if path[-1] in known or not self._is_wrapper(path)), ())

        trained = {class_of(folder, set()) for folder in self.folders if self.split_of(folder) in (None, "train")}
        known = {path[-1] for path in trained if path}
        return {folder: path for folder in self.folders if (path := class_of(folder, known))}

    def _lies_in_a_class(self, path: Folder) -> bool:
        return any(
            path[:depth] not in self.splits and not self._is_wrapper(path[:depth]) for depth in range(1, len(path))
        )

    def _is_wrapper(self, path: Folder) -> bool:
        """The only unmarked folder in its parent, if it holds further folders."""
        unmarked = (name for name in self.children[path[:-1]] if (*path[:-1], name) not in self.splits)
        return bool(self.children[path]) and all(name == path[-1] for name in unmarked)

    def _check_one_reading(self, class_of: Mapping[Folder, Folder], options: SourceOptions, with_table: str) -> None:
        split_of = {folder: self.split_of(path) or "train" for folder, path in class_of.items()}
        first = min(split_of.values(), key=SPLITS.index, default="train")
        trained = {folder: path for folder, path in class_of.items() if split_of[folder] == first}
        classes = sorted({path[-1] for path in trained.values()})
        if len(classes) < 2:
            if trained or len(self.folders) == 1:  # evaluate takes one class, and prepare names its own needs
                return
            raise ValueError(
                f"The images in {self.root} are not in one subfolder per class. Pass {with_table}; or class_level=1 if "
                "its folders are the classes; or `pattern` if the files' names hold them."
            )
        *parent, _ = min(trained.values())
        level, readings = len(parent) + 1, []
        for name in sorted(self.children[tuple(parent)]):
            path, split = (*parent, name), self.splits.get((*parent, name))
            is_flat_split = split and not self.children[path] and name not in self._given
            if is_flat_split or (not split and split_mentioned(name) == "test"):
                readings.append(f"test={name!r} if that folder is no class, and holds test images")
            elif split == "train" and name not in self._given:
                readings.append(f"train={name!r} if that folder holds the classes, and the others are for testing")
        for depth, names in self._inner_levels(trained, options).items():
            readings.append(f"class_level={depth} if they are {listed(names)}")
            if len(names) <= len(classes):
                readings.append(f"class_level={depth}, group_level={level} if each of {listed(classes)} is one patient")
            else:
                readings.append(f"group_level={depth} if each of {listed(names)} is one patient or scene")
            readings.append(f"train={classes[0]!r} if only that folder is for training")
        if readings:
            readings = [
                f"class_level={level} if the classes are {listed(sorted(self.children[tuple(parent)]))}",
                *readings,
            ]
            raise ValueError(
                f"The folders in {self.root.joinpath(*parent)} have more than one reading. Pass "
                f"{'; or '.join(dict.fromkeys(readings))}; or {with_table}."
            )

    def _inner_levels(self, class_of: Mapping[Folder, Folder], options: SourceOptions) -> dict[int, list[str]]:
        """The levels within the classes that could be classes themselves, with their names."""
        pairs: defaultdict[int, set[tuple[str, str]]] = defaultdict(set)
        for folder, path in class_of.items():
            for level in range(len(path) + 1, len(folder) + 1):
                name = folder[level - 1]
                if folder[:level] not in self.splits and level != options.group_level and not names_a_group(name):
                    pairs[level].add((path[-1], name))
        found = {}
        for level, own in sorted(pairs.items()):
            classes, names = map(Counter, zip(*own, strict=True))
            divides_a_class, recurs = max(classes.values()) > 1, sum(count > 1 for count in names.values()) > 1
            if divides_a_class or recurs:
                found[level] = sorted(names)
        return found
