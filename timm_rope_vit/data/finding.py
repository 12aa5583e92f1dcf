"""The one way to find the images in a folder."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..system.outputs import read_ledger
from .errors import RefusedImageError, UnreadableImageError
from .images import image_suffixes, opened

HIDDEN = "hidden, or made by the system."
_SYSTEM_NAMES = ("__macosx", "@eadir", "thumbs.db", "desktop.ini")

Images = str | os.PathLike[str] | Image.Image | np.ndarray | Iterable[Any]
Skip = Callable[[Path, str], None]  # is told of a path that is left out, and why


def find_images(folder: Path, skip: Skip, _ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every image under `folder`, in order of name. A file counts by its suffix, or else by its first bytes."""
    real = folder.resolve()
    if real in _ancestors:
        skip(folder, "a link back to a folder above it.")
        return
    written = read_ledger(folder)
    for name in sorted(path.name for path in folder.iterdir()):
        path = folder / name
        if is_hidden(path) or ("a sweep", name) in written:  # its plot may lie among its data
            skip(path, HIDDEN)
        elif path.is_dir():
            yield from find_images(path, skip, _ancestors | {real})
        elif not path.is_file():
            skip(path, "a broken link, or no ordinary file.")
        elif path.suffix.lower() not in image_suffixes() and (reason := _why_no_image(path)):
            skip(path, reason)
        else:
            yield path


def _why_no_image(file: Path) -> str | None:
    try:
        with opened(file):
            return None
    except UnreadableImageError as error:
        return None if isinstance(error, RefusedImageError) else error.reason


def list_images(folder: Path) -> list[Path]:
    """`find_images`, with one warning for the visible files that are no images."""
    skipped: dict[Path, str] = {}
    images = list(find_images(folder, skipped.__setitem__))
    if others := [f"{path}: {reason}" for path, reason in skipped.items() if reason != HIDDEN]:
        warnings.warn(f"Skipped {len(others)} of the files in {folder}, such as {others[0]}", stacklevel=2)
    if not images:
        raise ValueError(f"There are no images in {folder}.")
    return images


def is_hidden(path: Path) -> bool:
    return path.name.startswith(".") or path.name.lower() in _SYSTEM_NAMES


def expand_folders(images: Images) -> Iterator[str | Image.Image | np.ndarray]:
    """One image or many, with each folder replaced by its images. An array of four axes is a batch."""
    is_one = isinstance(images, str | os.PathLike | Image.Image) or (isinstance(images, np.ndarray) and images.ndim < 4)
    for image in [images] if is_one or not isinstance(images, Iterable) else images:
        if isinstance(image, Image.Image | np.ndarray):
            yield image
        elif not isinstance(image, str | os.PathLike):
            raise ValueError(
                f"Give folders, files, Pillow images or NumPy arrays, but one is a {type(image).__name__}."
            )
        elif Path(image).is_dir():
            yield from map(str, list_images(Path(image)))
        else:
            yield os.fspath(image)
