"""The one way to find the images in a folder."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from .images import UnreadableImageError, image_suffixes, opened

HIDDEN = "hidden, or made by the system."
_SYSTEM_NAMES = ("__macosx", "@eadir", "thumbs.db", "desktop.ini")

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
        elif path.suffix.lower() in image_suffixes():
            yield path
        else:
            try:
                with opened(path):
                    pass
            except UnreadableImageError as error:
                skip(path, error.reason)
            else:
                yield path


def list_images(folder: Path, ignore: Callable[[Path], bool] = lambda path: False) -> list[Path]:
    """`find_images`, with one warning for the visible files that are no images."""
    skipped: dict[Path, str] = {}
    images = [file for file in find_images(folder, skipped.__setitem__) if not ignore(file)]
    if others := [f"{path}: {reason}" for path, reason in skipped.items() if reason != HIDDEN and not ignore(path)]:
        warnings.warn(f"Skipped {len(others)} of the files in {folder}, such as {others[0]}", stacklevel=2)
    if not images:
        raise ValueError(f"There are no images in {folder}.")
    return images


def is_hidden(path: Path) -> bool:
    return path.name.startswith(".") or path.name.lower() in _SYSTEM_NAMES


def expand_folders(names: Iterable[str]) -> list[str]:
    """The files that a user named, with each folder replaced by its images."""
    return [str(file) for name in names for file in (list_images(Path(name)) if Path(name).is_dir() else [name])]
