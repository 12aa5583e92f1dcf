"""The one way to find the images in a folder."""

import warnings
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from PIL import Image

from .images import UnreadableImageError, opened

HIDDEN = "hidden, or made by the system."
_SYSTEM_NAMES = ("__macosx", "@eadir", "thumbs.db", "desktop.ini")
_NOT_PICTURES = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")  # Pillow recognises these, but needs help to decode them
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "val", "valid", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}

Skip = Callable[[Path, str], None]  # is told of a path that is left out, and why


def find_images(folder: Path, skip: Skip, _ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every image under `folder`, in order of name. A file counts by its suffix, or else by its first bytes."""
    real = folder.resolve()
    if real in _ancestors:
        skip(folder, "a link back to a folder above it.")
        return
    for name in sorted(path.name for path in folder.iterdir()):
        path = folder / name
        if is_hidden(path):
            skip(path, HIDDEN)
        elif path.is_dir():
            yield from find_images(path, skip, _ancestors | {real})
        elif not path.is_file():
            skip(path, "a broken link, or no ordinary file.")
        elif path.suffix.lower() in _suffixes():
            yield path
        else:
            try:
                with opened(path):
                    pass
            except UnreadableImageError as error:
                skip(path, error.reason)
            else:
                yield path


def list_images(folder: Path) -> list[Path]:
    """`find_images`, with one warning for the visible files that are no images."""
    skipped: dict[Path, str] = {}
    images = list(find_images(folder, skipped.__setitem__))
    if others := [f"{path}: {reason}" for path, reason in skipped.items() if reason != HIDDEN]:
        warnings.warn(f"Skipped {len(others)} of the files in {folder}, such as {others[0]}", stacklevel=2)
    if not images:
        raise ValueError(f"There are no images in {folder}.")
    return images


def find_splits(folder: Path) -> dict[Path, str]:
    """Subfolder -> "train", "validation" or "test"; empty if the subfolders are classes, one of which may be trains."""
    folders = _subfolders(folder)
    splits = {path: _SPLITS[path.name.lower()] for path in folders if path.name.lower() in _SPLITS}
    holds_classes = any(_subfolders(path) for path in splits)
    return splits if holds_classes and (len(splits) > 1 or len(folders) == 1) else {}


def is_hidden(path: Path) -> bool:
    return path.name.startswith(".") or path.name.lower() in _SYSTEM_NAMES


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not is_hidden(path))


@cache
def _suffixes() -> set[str]:
    formats = Image.registered_extensions()
    return {suffix for suffix, name in formats.items() if name in Image.OPEN and name not in _NOT_PICTURES}
