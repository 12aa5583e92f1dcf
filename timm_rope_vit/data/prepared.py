"""The folder that `prepare` writes: its names, and what it remembers from one run to the next."""

import json
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from .entries import ID_LENGTH, Entry, pixel_digest
from .errors import UnreadableImageError
from .images import as_shown, opened
from .splitting import Earlier

CLASS_MAP, MANIFEST, RECORD, SKIPPED = "classes.txt", "manifest.csv", "prepared.json", "skipped.txt"
PHOTOS, MASKS = "images", "masks"  # with masks, the folders that each split has in place of the classes
_COPY = re.compile(rf"(?P<stem>.*)-(?P<id>[0-9a-f]{{{ID_LENGTH}}})\.(jpg|png)", re.DOTALL)


def copy_of(entry: Entry) -> str:
    """Its path in the folder. The id keeps apart files of one name from different subfolders or formats."""
    return f"{entry.row.split}/{entry.row.label or PHOTOS}/{entry.stem}-{entry.id}{entry.suffix or '.png'}"


def mask_of_copy(copy: Path) -> Path:
    return copy.parents[1] / MASKS / f"{copy.stem}.png"


def id_in_name(file: Path) -> str | None:
    """The id of an image in a prepared folder. Others' files may end alike, as those named by a UUID do."""
    match = _COPY.fullmatch(file.name)
    is_prepared = len(file.parents) > 2 and (file.parents[2] / SKIPPED).is_file()
    return match["id"] if match and is_prepared else None


def image_id(file: str) -> str:
    """A short hash of the pixels, which is the same for a photo and for its prepared copy. A damaged file has none."""
    if known := id_in_name(Path(file)):
        return known
    with suppress(UnreadableImageError), opened(file) as stored:
        return pixel_digest(stored, as_shown(stored, 3)).hex()[:ID_LENGTH]
    return ""


def read_record(folder: Path) -> dict[str, Any]:
    """Empty for a folder that has none."""
    file = folder / RECORD
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (TypeError, ValueError) as error:
        raise ValueError(f"{file} is damaged ({error}). Run `timm-rope-vit prepare` into a new folder.") from error


def ids_in(folder: Path, split: str) -> set[str]:
    return {copy["id"] for file in folder.glob(f"{split}/*/*") if (copy := _COPY.fullmatch(file.name))}


def ids_ever_in(folder: Path, split: str) -> set[str]:
    """Those that lie in the split, or that `prepare` has ever put there. A run of train.py may have seen any."""
    return ids_in(folder, split) | set(read_record(folder).get("ever", {}).get(split, ()))


def earlier_splits(folder: Path) -> Earlier:
    """Where each image lies in the folder. It is known by its pixels or, once edited, by its class and name.

    An image that was for testing has never been trained on, so it may lie anywhere.
    """
    by_id = {}
    by_name: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    for split in ("train", "validation"):
        for file in folder.glob(f"{split}/*/*"):
            if copy := _COPY.fullmatch(file.name):
                by_id[copy["id"]] = split
                by_name[file.parent.name, copy["stem"]].add(split)

    def split_of(entry: Entry) -> str | None:
        namesakes = by_name.get((entry.row.label or PHOTOS, entry.stem), ())
        return by_id.get(entry.id) or min(namesakes, default=None)  # "train" comes first, and is the safe one

    return split_of


def is_untouched_since_format_3(folder: Path, file: Path) -> bool:
    """That release kept no ledger, but it wrote its record last. An edit dates a file after it, and a move a folder."""
    record, parents = folder / RECORD, file.relative_to(folder).parents[:-1]
    is_ours = _COPY.fullmatch(file.name) or (file.name in (CLASS_MAP, RECORD, SKIPPED) and not parents)
    if not is_ours or not record.is_file() or (folder / MANIFEST).exists():
        return False
    return all(path.lstat().st_mtime_ns <= record.stat().st_mtime_ns for path in (file, *map(folder.joinpath, parents)))
