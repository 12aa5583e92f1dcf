"""The folder that `prepare` writes: its names, and what a later command reads from it."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from .entries import Entry, name_of
from .splitting import Earlier

CLASS_MAP, SKIPPED, RECORD = "classes.txt", "skipped.txt", "prepared.json"
_IMAGE = re.compile(
    r"(?P<split>train|validation|test)/(?P<label>[^/]+)/(?P<name>[^/]*)-(?P<id>[0-9a-f]{12})\.(jpg|png)"
)


def file_name(entry: Entry, suffix: str) -> str:
    """The digest keeps apart files of one name from different subfolders or formats."""
    return f"{name_of(entry)}-{_id(entry)}{suffix}"


def is_own(folder: Path, name: str) -> bool:
    """Whether `prepare` wrote this path below the folder."""
    return (name in (CLASS_MAP, SKIPPED, RECORD) or bool(_IMAGE.fullmatch(name))) and (folder / SKIPPED).is_file()


def write_record(folder: Path, division: dict[str, Any], white_level: int | None) -> None:
    (folder / RECORD).write_text(json.dumps({"division": division, "white_level": white_level}, indent=2))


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
        return by_id.get(_id(entry)) or min(namesakes, default=None)  # "train" comes first, and is the safe one

    return split_of


def _id(entry: Entry) -> str:
    return entry.digest.hex()[:12]
