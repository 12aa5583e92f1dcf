"""Turn a folder of class folders into a data set that timm's train.py reads as `predict` would."""

import hashlib
import itertools
import os
import shutil
import warnings
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from unicodedata import normalize

from timm.utils import natural_key
from tqdm import tqdm

from ..staging import recover, staged
from .finding import Skip, find_images, find_splits
from .images import UnreadableImageError, as_shown, opened
from .splitting import Catalogue, Entry

CLASS_MAP, SKIPPED = "classes.txt", "skipped.txt"
_ENTRIES = {"train", "validation", "test", CLASS_MAP, SKIPPED, ".DS_Store"}
_TIMM_SUFFIXES = {"JPEG": ".jpg", "MPO": ".jpg", "PNG": ".png"}  # train.py sees no other files
_THREADS = min(os.cpu_count() or 1, 4)  # Pillow decodes outside the GIL; each thread holds one image


@dataclass
class Prepared:
    classes: list[str] = field(default_factory=list)
    channels: int = 1
    images: Counter[str] = field(default_factory=Counter)  # by split
    converted: int = 0
    skipped: Counter[str] = field(default_factory=Counter)  # by reason


def prepare(source: Path, out: Path, *, validation: float = 0.2, seed: int = 0, overwrite: bool = False) -> Prepared:
    """Write OUT/SPLIT/CLASS/IMAGE, the class map and the list of what was skipped. `source` is only read."""
    _check_places(source, out, overwrite)
    result = Prepared()
    with staged(out) as draft, Catalogue(seed) as catalogue:
        pool = draft / "converted"
        pool.mkdir(parents=True)
        with (draft / SKIPPED).open("w", encoding="utf-8", errors="backslashreplace") as log:

            def skip(path: Path, reason: str) -> None:
                result.skipped[reason.partition(" (")[0].rstrip(".")] += 1
                print(f"{path}: {reason}", file=log)

            for entry in _read_all(source, pool, skip):
                catalogue.add(entry)
            for split, entry in catalogue.split(validation, skip):
                _place(entry, draft / split / entry.label)
                result.images[split] += 1
                result.converted += entry.converted is not None
                result.channels = max(result.channels, entry.channels)
        shutil.rmtree(pool)

        result.classes = sorted(sorted(path.name for path in draft.glob("train/*")), key=natural_key)
        if len(result.classes) < 2:
            reasons = "".join(f" Skipped {count}: {reason}." for reason, count in result.skipped.most_common(3))
            raise ValueError(
                f"Training needs two classes of two different images each, but {source} has {len(result.classes)}. "
                f"Give the folder that holds one subfolder per class.{reasons}"
            )
        (draft / CLASS_MAP).write_text("".join(f"{name}\n" for name in result.classes), encoding="utf-8")
        _check_places(source, out, overwrite)  # a long run leaves time for files to arrive
    return result


def _check_places(source: Path, out: Path, overwrite: bool) -> None:
    if not source.is_dir():
        raise FileNotFoundError(f"There is no folder {source}. Give one that holds a subfolder of images per class.")
    if out.resolve().is_relative_to(source.resolve()) or source.resolve().is_relative_to(out.resolve()):
        raise ValueError(f"One of {source} and {out} lies within the other. Choose a folder beside the source.")
    recover(out)
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if not out.is_dir() or not {CLASS_MAP, SKIPPED} <= {path.name for path in out.iterdir()} <= _ENTRIES:
        raise FileExistsError(f"{out} holds something other than a prepared data set. Choose a new folder.")
    if not overwrite:
        raise FileExistsError(f"{out} already holds a data set. Choose a new folder, or pass --overwrite.")


def _class_files(source: Path, skip: Skip) -> Iterator[tuple[Path, str, str]]:
    """(file, split, class). Folders within a class belong to it, whereas train.py would make classes of them."""
    splits = {folder.name: split for folder, split in find_splits(source).items()}
    if splits and "train" not in splits.values():  # nothing to keep apart from, so divide them anew
        splits = dict.fromkeys(splits, "train")
    for file in find_images(source, skip):
        folders = file.relative_to(source).parts[:-1]
        split, folders = (splits.get(folders[0]), folders[1:]) if splits and folders else ("train", folders)
        if split is None or not folders or not folders[0].strip():
            skip(file, "not in the folder of a class.")
        else:
            # A class map is UTF-8, and timm strips its lines. macOS decomposes accents.
            label = normalize("NFC", " ".join(folders[0].split())).encode(errors="backslashreplace").decode()
            yield file, split, label


def _read_all(source: Path, pool: Path, skip: Skip) -> Iterator[Entry]:
    total = sum(len(names) for _, _, names in os.walk(source))
    files = enumerate(tqdm(_class_files(source, skip), "Reading", total, unit="file", disable=None))
    # Opening an image sets a warning filter for a moment, which threads could leave set.
    with warnings.catch_warnings(), ThreadPoolExecutor(_THREADS) as threads:
        while chunk := list(itertools.islice(files, 16 * _THREADS)):
            jobs = [threads.submit(_read, *item, pool / f"{number}.png") for number, item in chunk]
            for job, (_, (file, _, _)) in zip(jobs, chunk, strict=True):
                try:
                    yield job.result()
                except UnreadableImageError as error:
                    skip(file, error.reason)


def _read(file: Path, split: str, label: str, spare: Path) -> Entry:
    """Decode the file. Unless train.py's plain `convert` shows the same picture, save that at `spare`."""
    with opened(file) as stored:
        shown = as_shown(stored, 3)
        suffix = _TIMM_SUFFIXES.get(stored.format or "")
        pixels = shown.tobytes()
        has_palette_alpha = stored.mode == "P" and stored.has_transparency_data  # train.py would warn at each read
        plain = stored.convert("RGB") if suffix and not has_palette_alpha else None
    is_ready = plain is not None and plain.size == shown.size and plain.tobytes() == pixels
    grey = shown.convert("L")
    is_grey = grey.convert("RGB").tobytes() == pixels
    if not is_ready:
        converted = grey if is_grey else shown
        converted.info = {}  # its EXIF and transparency have been applied
        converted.save(spare, compress_level=1)
    digest = hashlib.sha256(repr(shown.size).encode())
    digest.update(pixels)
    # The digest keeps apart files of one name from different subfolders or formats.
    stem = file.stem.encode(errors="replace").decode()[:50]
    name = f"{stem}-{digest.hexdigest()[:12]}{suffix if is_ready else '.png'}"
    return Entry(file, split, label, digest.digest(), name, 1 if is_grey else 3, None if is_ready else spare)


def _place(entry: Entry, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if entry.converted is not None:
        entry.converted.rename(folder / entry.name)
        return
    try:
        (folder / entry.name).hardlink_to(entry.file.resolve())
    except OSError:  # another file system, or one without links
        shutil.copyfile(entry.file, folder / entry.name)
