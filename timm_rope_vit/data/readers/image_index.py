"""Find the image that a table's cell names, in time that does not grow with the number of images."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize
from urllib.parse import unquote

from ..images import image_suffixes

Parts = tuple[str, ...]  # folder names, in lower case

_UPLOAD_PREFIX = re.compile(r"[0-9a-f]{8}-")  # Label Studio puts it before the name of each file that it is given


class _Cell(NamedTuple):
    folder: Parts
    name: str
    is_absolute: bool


class ImageIndex:
    """The images below `source`, by their names and by the last folders of their paths."""

    def __init__(self, source: Path, files: Sequence[Path]) -> None:
        root, source_depth = _folded(source.resolve().parts), len(source.parts)
        folders: dict[Parts, Parts] = {}  # so that the files of a folder share one tuple
        self._folder_of: dict[Path, Parts] = {}
        for file in files:
            relative = file.parts[source_depth:-1]
            if relative not in folders:
                folders[relative] = root + _folded(relative)
            self._folder_of[file] = folders[relative]
        self._endings = {folder[start:] for folder in folders.values() for start in range(len(folder))}
        self._holding_images = {folder[:stop] for folder in folders.values() for stop in range(1, len(folder) + 1)}
        self._root_depth = len(root)
        self._shared_depth = len(os.path.commonprefix(list(folders.values())))  # noqa: RUF071 (tuples)
        self._by_depth: dict[int, dict[tuple[Parts, str], list[Path]]] = {}

    def resolve(self, texts: Sequence[str], table: Path) -> list[list[Path]]:
        """For each cell of one column of `table`, the images that it may mean.

        A path may begin elsewhere, as on the machine that wrote the table, but must not contradict the image's.
        """
        cells = {text: self._parse(text) for text in dict.fromkeys(texts)}
        claimed = {self._longest_ending(cell.folder) for cell in cells.values()} - {()}
        home = _folded(table.parent.resolve().parts)
        found = {text: _closest_in_name(self._find(cell, home, claimed), cell.name) for text, cell in cells.items()}
        return [found[text] for text in texts]

    def _find(self, cell: _Cell, home: Parts, claimed: set[Parts]) -> list[Path]:
        """`home` is the table's folder, and `claimed` holds the endings that its paths share with real folders."""
        from_home = home + cell.folder
        if from_home in self._endings and (files := self._named(from_home, cell.name)):
            return files
        ending = self._longest_ending(cell.folder)
        files = self._named(ending, cell.name)
        if not ending and home in self._holding_images:  # train/metadata.csv does not speak of test/
            files = [file for file in files if self._folder_of[file][: len(home)] == home]
        is_from_elsewhere = cell.is_absolute and not claimed
        if ending == cell.folder or is_from_elsewhere:
            return files
        return [file for file in files if self._may_end_in(file, len(ending), claimed)]

    def _parse(self, text: str) -> _Cell:
        if "://" in text or "?d=" in text:  # the second is how Label Studio serves a local file
            address = re.sub(r"^.*\?d=", "/", text).partition("?")[0]
            text = unquote(address)
        text = text.replace("\\", "/")
        *folder, name = [part for part in text.split("/") if part not in ("", ".", "..")] or [""]
        is_absolute = bool(re.match(r"[/~]|\w+:/", text))
        if _UPLOAD_PREFIX.match(name) and has_image_suffix(name) and not self._named((), name):
            name = _UPLOAD_PREFIX.sub("", name, count=1)
            folder, name = [], self._names_before_upload.get(name, name)
        return _Cell(_folded(folder), name, is_absolute)

    @cached_property
    def _names_before_upload(self) -> dict[str, str]:
        """An upload turns spaces into underscores, and drops other signs. A name that it keeps comes first."""
        names = [file.name for file in self._folder_of]
        changed = {re.sub(r"[^-\w.]", "", name.replace(" ", "_")): name for name in names}
        return changed | {name: name for name in names}

    def _longest_ending(self, folder: Parts) -> Parts:
        return next((folder[start:] for start in range(len(folder)) if folder[start:] in self._endings), ())

    def _may_end_in(self, file: Path, depth: int, claimed: set[Parts]) -> bool:
        """Whether agreeing on only the last `depth` folders is enough: no other row's path fits this one better."""
        folder = self._folder_of[file]
        is_in_a_subfolder = len(folder) > self._root_depth
        needed = max(len(folder) - self._shared_depth, is_in_a_subfolder)
        return depth >= needed and not any(folder[start:] in claimed for start in range(len(folder) - depth))

    def _named(self, ending: Parts, name: str) -> list[Path]:
        depth = len(ending)
        if depth not in self._by_depth:
            index = self._by_depth[depth] = defaultdict(list)
            for file, folder in self._folder_of.items():
                index[folder[max(len(folder) - depth, 0) :], _key(file.name)].append(file)
        return self._by_depth[depth].get((ending, _key(name)), [])


def has_image_suffix(name: str) -> bool:
    return "." in name and name[name.rindex(".") :].lower() in image_suffixes()


def _closest_in_name(files: list[Path], name: str) -> list[Path]:
    """Choose between 7.png, 7.jpg and 007.png."""
    if has_image_suffix(name):  # no spreadsheet took this for a number, so its zeros count
        files = [file for file in files if _stem(file.name) == _stem(name)]
    return [file for file in files if name in (file.name, file.stem)] or files


def _key(name: str) -> str:
    """A spreadsheet drops the zeros of 007, and pandas writes it as 7.0."""
    stem = _stem(name)
    number = re.fullmatch(r"0*(\d+)(\.0)?", stem)
    return number[1] if number else stem


def _stem(name: str) -> str:
    return normalize("NFC", name.rpartition(".")[0] if has_image_suffix(name) else name).lower()


def _folded(parts: Sequence[str]) -> Parts:
    return tuple(normalize("NFC", part).lower() for part in parts)
