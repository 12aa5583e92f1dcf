"""Divide images between training and validation: by class, by a seed, and with no picture on both sides."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from .finding import Skip

SPLITS = ("train", "validation", "test")  # of two copies of a picture, the one in the earlier split stays


class Entry(NamedTuple):
    file: str  # a million of these take less than half the memory of as many `Path`s
    split: str
    label: str
    digest: bytes  # of the pixels, so that it finds one picture in two formats
    suffix: str | None  # the one under which train.py reads the file as it is; None if it was converted
    channels: int


def divide(entries: list[Entry], validation: float, seed: int, skip: Skip) -> Iterator[tuple[str, Entry]]:
    """Each image that stays, with its split. A class without validation images gives up that share of its own."""

    def lot(entry: Entry) -> bytes:  # drawn from the picture, so neither names nor their order decide the split
        return hashlib.sha256(str(seed).encode() + entry.digest).digest()

    by_class: defaultdict[str, list[Entry]] = defaultdict(list)
    for entry in _distinct(entries, skip):
        by_class[entry.label].append(entry)
    for members in by_class.values():
        counts = Counter(entry.split for entry in members)
        if not counts["train"] or counts["train"] + counts["validation"] < 2:
            for entry in members:
                skip(Path(entry.file), "its class has too few images.")
            continue
        share = max(round(validation * counts["train"]), 1)
        owed = 0 if counts["validation"] else min(share, counts["train"] - 1)
        for entry in sorted(members, key=lot):
            moves = entry.split == "train" and owed > 0
            owed -= moves
            yield "validation" if moves else entry.split, entry


def _distinct(entries: list[Entry], skip: Skip) -> Iterable[Entry]:
    """One copy of each picture that has one class, if that class has training images."""
    trained = {entry.label for entry in entries if entry.split == "train"}
    first: dict[bytes, Entry] = {}
    disputed = set()
    for entry in sorted(entries, key=lambda entry: SPLITS.index(entry.split)):
        if entry.label in trained and first.setdefault(entry.digest, entry).label != entry.label:
            disputed.add(entry.digest)
    for entry in entries:
        if entry.label not in trained:
            skip(Path(entry.file), "its class has no training images.")
        elif entry.digest in disputed:
            skip(Path(entry.file), "the same picture is in another class.")
        elif first[entry.digest] is not entry:
            skip(Path(entry.file), "a copy of a picture that is kept.")
        else:
            yield entry
