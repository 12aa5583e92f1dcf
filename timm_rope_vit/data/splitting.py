"""Divide images between training and validation: by class, by a seed, and with no picture on both sides."""

import hashlib
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .finding import Skip

_SPLITS = ("train", "validation", "test")  # of two copies of a picture, the one in the earlier split stays
_CLASSES_WHERE = "label IN (SELECT label FROM images GROUP BY label HAVING {})"
_EXCLUSIONS = {  # reason -> which rows, applied in this order; `split` indexes _SPLITS
    "its class has no training images.": _CLASSES_WHERE.format("SUM(split = 0) = 0"),
    "the same picture is in another class.": (
        "digest IN (SELECT digest FROM images GROUP BY digest HAVING COUNT(DISTINCT label) > 1)"
    ),
    "a copy of a picture that is kept.": (
        "rowid IN (SELECT id FROM (SELECT rowid AS id, RANK() OVER (PARTITION BY digest ORDER BY split, rowid) AS copy "
        "FROM images) WHERE copy > 1)"
    ),
    "its class has too few images.": _CLASSES_WHERE.format("SUM(split = 0) = 0 OR SUM(split < 2) < 2"),
}


class Entry(NamedTuple):
    file: Path
    split: str  # where the source has it; an unsplit source is all "train"
    label: str
    digest: bytes  # of the pixels, so that it finds one picture in two formats
    name: str  # in the prepared folder
    channels: int
    converted: Path | None  # None if the file serves as it is


class Catalogue:
    """The images found so far. They are listed in a temporary database on disk, so memory does not grow with them."""

    def __init__(self, seed: int) -> None:
        self._seed = str(seed).encode()
        self._db = sqlite3.connect("")
        self._db.execute("CREATE TABLE images (file, split, label, digest, name, channels, converted, lot)")
        self._db.execute("CREATE INDEX by_label ON images (label, lot)")

    def add(self, entry: Entry) -> None:
        # Drawn from the picture itself, so the split does not depend on names or on the order of the files.
        lot = hashlib.sha256(self._seed + entry.digest).digest()
        file, converted = (path and os.fsencode(path) for path in (entry.file, entry.converted))
        row = (file, _SPLITS.index(entry.split), entry.label, entry.digest, entry.name, entry.channels, converted, lot)
        self._db.execute("INSERT INTO images VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)

    def split(self, validation: float, skip: Skip) -> Iterator[tuple[str, Entry]]:
        """Each image that stays, with its split. A class without validation images gives up that share of its own."""
        for reason, condition in _EXCLUSIONS.items():
            for (file,) in self._db.execute(f"SELECT file FROM images WHERE {condition} ORDER BY rowid"):
                skip(Path(os.fsdecode(file)), reason)
            self._db.execute(f"DELETE FROM images WHERE {condition}")

        counts = "SELECT label, SUM(split = 0), SUM(split = 1) FROM images GROUP BY label"
        for label, training, validating in self._db.execute(counts).fetchall():
            owed = 0 if validating else min(max(round(validation * training), 1), training - 1)
            for entry in self._entries(label):
                moves = entry.split == "train" and owed > 0
                owed -= moves
                yield "validation" if moves else entry.split, entry

    def __enter__(self) -> "Catalogue":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._db.close()
        if isinstance(error, sqlite3.OperationalError):
            raise OSError(f"The list of images could not be kept ({error}). Free some room in TMPDIR.") from error

    def _entries(self, label: str) -> Iterator[Entry]:
        rows = self._db.execute("SELECT * FROM images WHERE label = ? ORDER BY lot", (label,))
        for file, split, _, digest, name, channels, converted, _ in rows:
            converted = converted and Path(os.fsdecode(converted))
            yield Entry(Path(os.fsdecode(file)), _SPLITS[split], label, digest, name, channels, converted)
