"""The folder that `prepare` writes: its names, and what a later command reads from it."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from .entries import Entry, name_of
from .labels import as_line, class_name
from .masks.paints import Paint
from .splitting import Earlier, Unit

CLASS_MAP, SKIPPED, RECORD = "classes.txt", "skipped.txt", "prepared.json"
SPLITS = ("train", "validation", "test")
_FILE_NAME = re.compile(r"(?P<name>[^/]*)-(?P<id>[0-9a-f]{12})\.(jpg|png)")
_IMAGE = re.compile(rf"(?P<split>train|validation|test)/(?P<label>[^/]+)/{_FILE_NAME.pattern}")


def file_name(entry: Entry, suffix: str) -> str:
    """The digest keeps apart files of one name from different subfolders or formats."""
    return f"{name_of(entry)}-{id_of(entry)}{suffix}"


def is_own(folder: Path, name: str) -> bool:
    """Whether `prepare` wrote this path below the folder."""
    return (name in (CLASS_MAP, SKIPPED, RECORD) or bool(_IMAGE.fullmatch(name))) and (folder / SKIPPED).is_file()


def write_record(folder: Path, units: list[Unit], **facts: Any) -> None:
    related = [[id_of(entry) for entry in unit] for unit in units if len(unit) > 1]
    (folder / RECORD).write_text(json.dumps(facts | {"related": related}, indent=2))


def read_classes(folder: Path) -> list[str]:
    """In the order of a model's outputs."""
    lines = (folder / CLASS_MAP).read_text(encoding="utf-8-sig").splitlines()
    as_name = as_line if read_paints(folder) else class_name  # only a classifier's classes are folders too
    return [as_name(line) for line in lines if line.strip()]


def read_paints(folder: Path) -> list[Paint]:
    """What stands for each class in the masks. A folder of classes has none."""
    return [Paint(*paint) for paint in read_record(folder).get("paints", [])]


def read_record(folder: Path) -> dict[str, Any]:
    """Empty for a folder that has none."""
    file = folder / RECORD
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (TypeError, ValueError) as error:
        raise ValueError(f"{file} is damaged ({error}). Delete it, and run `prepare --overwrite` again.") from error


def earlier_splits(folder: Path) -> Earlier:
    """Where each image lies in the folder. It is known by its pixels or, once edited, by its class and name."""
    by_id = {}
    by_name: defaultdict[tuple[str | None, str], set[str]] = defaultdict(set)
    for file in folder.glob("*/*/*"):
        if image := _IMAGE.fullmatch(file.relative_to(folder).as_posix()):
            # An image that once was for testing has never been trained on, so it may lie anywhere.
            if image["split"] != "test":
                by_id[image["id"]] = image["split"]
                by_name[image["label"], image["name"]].add(image["split"])

    def split_of(entry: Entry) -> str | None:
        namesakes = by_name.get((entry.label, name_of(entry)), ())
        return by_id.get(id_of(entry)) or min(namesakes, default=None)  # "train" comes first, and is the safe one

    return split_of


def id_of(entry: Entry) -> str:
    return entry.digest.hex()[:12]


def id_in_name(file: Path) -> str | None:
    """The id of an image in a prepared folder. Others' files may end alike, as those named by a UUID do."""
    match = _FILE_NAME.fullmatch(file.name)
    is_prepared = len(file.parents) > 2 and (file.parents[2] / SKIPPED).is_file()
    return match["id"] if match and is_prepared else None
