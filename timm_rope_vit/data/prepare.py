"""Turn a download into a data set that timm's train.py reads as `predict` would."""

import hashlib
import itertools
import os
import re
import shutil
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from timm.utils import natural_key
from tqdm import tqdm

from ..staging import check_replaceable, staged
from .finding import Skip, find_images
from .images import UnreadableImageError, as_shown, opened
from .labels import class_name
from .splitting import SPLITS, Entry, divide
from .structure import Labelled, label_by_folders

CLASS_MAP, SKIPPED = "classes.txt", "skipped.txt"
_OWN_IMAGE = re.compile(rf"({'|'.join(SPLITS)})/[^/]+/[^/]*-[0-9a-f]{{12}}\.(jpg|png)")
_TIMM_SUFFIXES = {"JPEG": ".jpg", "MPO": ".jpg", "PNG": ".png"}  # train.py sees no other files
_THREADS = min(os.cpu_count() or 1, 4)  # Pillow decodes outside the GIL; each thread holds one image

Labeller = Callable[[Path, Sequence[Path], Skip], Iterable[Labelled]]


@dataclass
class Prepared:
    classes: dict[str, Counter[str]] = field(default_factory=dict)  # in output order, with the images in each split
    channels: int = 1
    converted: int = 0
    skipped: Counter[str] = field(default_factory=Counter)  # by reason

    @property
    def images(self) -> Counter[str]:
        return sum(self.classes.values(), Counter())


def prepare(
    source: Path,
    out: Path,
    labeller: Labeller = label_by_folders,
    *,
    validation: float = 0.2,
    seed: int = 0,
    overwrite: bool = False,
) -> Prepared:
    """Write OUT/SPLIT/CLASS/IMAGE, the class map and the list of what was skipped. `source` is only read."""
    _check_places(source, out, overwrite)
    result = Prepared()
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    with staged(out) as draft:
        pool = draft / "converted"
        pool.mkdir(parents=True)
        with (draft / SKIPPED).open("w", encoding="utf-8", errors="backslashreplace") as log:

            def skip(path: Path, reason: str) -> None:
                result.skipped[reason.partition(" (")[0].rstrip(".")] += 1
                print(f"{path}: {reason}", file=log)

            # The list is whole before an image is decoded, so a doubt about the labels costs no waiting.
            entries = list(_read_all(list(labeller(source, list(find_images(source, skip)), skip)), pool, skip))
            for split, entry in divide(entries, validation, seed, skip):
                _place(entry, pool, draft / split / entry.label)
                counts[entry.label][split] += 1
                result.converted += entry.suffix is None
                result.channels = max(result.channels, entry.channels)
        shutil.rmtree(pool)

        result.classes = {name: counts[name] for name in sorted(sorted(counts), key=natural_key)}
        _check_classes(result, source)
        (draft / CLASS_MAP).write_text("".join(f"{name}\n" for name in result.classes), encoding="utf-8")
        _check_places(source, out, overwrite)  # a long run leaves time for files to arrive
    return result


def _check_places(source: Path, out: Path, overwrite: bool) -> None:
    if not source.is_dir():
        raise FileNotFoundError(f"There is no folder {source}. Give one that holds a subfolder of images per class.")
    if out.resolve().is_relative_to(source.resolve()) or source.resolve().is_relative_to(out.resolve()):
        raise ValueError(f"One of {source} and {out} lies within the other. Choose a folder beside the source.")

    def is_own(name: str) -> bool:
        return (out / SKIPPED).is_file() and (name in (CLASS_MAP, SKIPPED) or bool(_OWN_IMAGE.fullmatch(name)))

    check_replaceable(out, "a data set", is_own, overwrite)


def _check_classes(result: Prepared, source: Path) -> None:
    if len(result.classes) < 2:
        reasons = "".join(f" Skipped {count}: {reason}." for reason, count in result.skipped.most_common(3))
        raise ValueError(
            f"Training needs two classes of two different images each, but {source} has {len(result.classes)}. "
            f"Give the folder that holds one subfolder per class, or --labels with a table.{reasons}"
        )
    spellings: dict[str, str] = {}
    for name in result.classes:
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            warnings.warn(f"{other!r} and {name!r} are two classes. If they are one, spell them alike.", stacklevel=2)
            break


def _read_all(labelled: list[Labelled], pool: Path, skip: Skip) -> Iterator[Entry]:
    """Decode the images. Each leaves `labelled` as its entry is made, so the two lists are never both whole."""
    labelled.reverse()
    waiting = iter(tqdm((labelled.pop() for _ in range(len(labelled))), "Reading", len(labelled), disable=None))
    # Opening an image sets a warning filter for a moment, which threads could leave set.
    with warnings.catch_warnings(), ThreadPoolExecutor(_THREADS) as threads:
        while chunk := list(itertools.islice(waiting, 16 * _THREADS)):
            jobs = [threads.submit(_read, image, pool) for image in chunk]
            for job, image in zip(jobs, chunk, strict=True):
                try:
                    yield job.result()
                except UnreadableImageError as error:
                    skip(image.file, error.reason)


def _read(image: Labelled, pool: Path) -> Entry:
    """Decode the file. Unless train.py's plain `convert` shows the same picture, save that in `pool`."""
    with opened(image.file) as stored:
        shown = as_shown(stored, 3)
        suffix = _TIMM_SUFFIXES.get(stored.format or "")
        pixels = shown.tobytes()
        has_palette_alpha = stored.mode == "P" and stored.has_transparency_data  # train.py would warn at each read
        plain = stored.convert("RGB") if suffix and not has_palette_alpha else None
    is_ready = plain is not None and plain.size == shown.size and plain.tobytes() == pixels
    grey = shown.convert("L")
    is_grey = grey.convert("RGB").tobytes() == pixels
    digest = hashlib.sha256(repr(shown.size).encode())
    digest.update(pixels)
    label = sys.intern(class_name(image.label))
    entry = Entry(
        str(image.file), image.split, label, digest.digest(), suffix if is_ready else None, 1 if is_grey else 3
    )
    if not is_ready:
        converted = grey if is_grey else shown
        converted.info = {}  # its EXIF and transparency have been applied
        converted.save(_converted(entry, pool), compress_level=1)
    return entry


def _converted(entry: Entry, pool: Path) -> Path:
    return pool / f"{hashlib.sha256(repr(entry).encode()).hexdigest()}.png"


def _place(entry: Entry, pool: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    file = Path(entry.file)
    stem = file.stem.encode(errors="replace").decode()[:50]
    # The digest keeps apart files of one name from different subfolders or formats.
    target = folder / f"{stem}-{entry.digest.hex()[:12]}{entry.suffix or '.png'}"
    if entry.suffix is None:
        _converted(entry, pool).rename(target)
        return
    try:
        target.hardlink_to(file.resolve())
    except OSError:  # another file system, or one without links
        shutil.copyfile(file, target)
