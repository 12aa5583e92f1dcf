"""Divide images between training and validation: by class, by a seed, and with nothing related on both sides."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from .duplicates import components
from .entries import Entry
from .readers.options import Log

Unit = list[Entry]  # images that must share a split, since they are duplicates or belong to one group
Earlier = Callable[[Entry], str | None]  # the split that an earlier run gave an image

_MAX_SHARING_GROUPS = 2
_KEPT_FIRST = {"test": 0, "train": 1, None: 1, "validation": 2}  # among identical pictures


def divide(
    entries: Sequence[Entry], duplicates: np.ndarray, validation: float, seed: int, earlier: Earlier, log: Log
) -> list[tuple[str, Unit]]:
    """Each unit of images that stay, with its split. A class without validation images gives up that share of its own.

    `duplicates` holds the (pairs, 2) indices of entries that show one picture.
    """
    units = [_kept_apart(unit, log) for unit in _units(entries, duplicates)]
    units = _of_trainable_classes(units, 2 if validation else 1, log)
    if any(
        {"train", "validation"} <= {earlier(entry) for entry in unit if entry.row.split != "test"} for unit in units
    ):
        log.conclude("Split: drawn anew, since related images lay on both sides.")
        earlier = lambda entry: None  # noqa: E731
    given = _sizes([[entry for unit in units for entry in unit if entry.row.split == "validation"]])
    sides: dict[str, list[Unit]] = {"train": [], "validation": [], "test": [], "free": []}
    for unit in units:
        side, unit = _bound_side(unit, earlier, log)
        sides["train" if side == "free" and given.keys() & _sizes([unit]) else side].append(unit)

    def lot(unit: Unit) -> bytes:  # drawn from the pictures, so neither names nor their order decide the split
        return min(hashlib.sha256(str(seed).encode() + entry.digest).digest() for entry in unit)

    free = sorted(sides.pop("free"), key=lot)
    held_out = _hold_out(free, _sizes(sides["train"]), _sizes(sides["validation"]), validation) if validation else ()
    for number, unit in enumerate(free):
        sides["validation" if number in held_out else "train"].append(unit)
    return [(split, unit) for split, units in sides.items() for unit in units]


def _units(entries: Sequence[Entry], duplicates: np.ndarray) -> list[Unit]:
    # A picture that many groups share, such as a black frame, does not make them one.
    holders = Counter(digest for digest, _ in {(own.digest, own.row.groups) for own in entries if own.row.groups})
    entries = [
        own._replace(row=own.row._replace(groups=())) if holders[own.digest] > _MAX_SHARING_GROUPS else own
        for own in entries
    ]
    first: dict[object, int] = {}
    links = [
        (earliest, number)
        for number, entry in enumerate(entries)
        for key in (entry.digest, *entry.row.groups)
        if (earliest := first.setdefault(key, number)) != number
    ]
    pairs = np.concatenate([duplicates, np.array(links, duplicates.dtype).reshape(-1, 2)])
    units: defaultdict[int, Unit] = defaultdict(list)
    for entry, unit in zip(entries, components(len(entries), pairs).tolist(), strict=True):
        units[unit].append(entry)
    return list(units.values())


def _kept_apart(unit: Unit, log: Log) -> Unit:
    """One of each picture that has one class, and beside a test image only test images."""
    labels: defaultdict[bytes, set[str | None]] = defaultdict(set)
    for entry in unit:
        labels[entry.digest].add(entry.row.label)
    tested = [entry.row for entry in unit if entry.row.split == "test"]
    tested_groups = {group: row for row in tested for group in row.groups}
    kept: dict[bytes, Entry] = {}
    for entry in sorted((own for own in unit if own.classes), key=lambda own: _KEPT_FIRST[own.row.split]):
        row = entry.row
        if tested and row.split != "test":
            relative = next(filter(None, map(tested_groups.get, row.groups)), None)
            reason = "in the group of a test image" if relative else "a copy of a test image"
            reason += ", or in its group" if row.groups and not relative else ""
            log.skip(row.file, f"{reason} ({(relative or tested[0]).file}).")
        elif len(labels[entry.digest] - {None}) > 1:
            log.skip(row.file, "the same picture is in another class.")
        elif (twin := kept.setdefault(entry.digest, entry)) is not entry:
            log.skip(row.file, f"a copy of a picture that is kept ({twin.row.file}).")
    return list(kept.values())


def _of_trainable_classes(units: list[Unit], fewest: int, log: Log) -> list[Unit]:
    """A mask stays whatever it shows, since it also holds other classes."""
    counts = Counter((entry.row.label, entry.row.split or "train") for unit in units for entry in unit)

    def is_trainable(entry: Entry) -> bool:
        trained, validated = (counts[entry.row.label, split] for split in ("train", "validation"))
        if entry.row.label and (not trained or trained + validated < fewest):
            log.skip(entry.row.file, f"its class has {'too few' if trained else 'no training'} images.")
            return False
        return True

    return [kept for unit in units if (kept := list(filter(is_trainable, unit)))]


def _bound_side(unit: Unit, earlier: Earlier, log: Log) -> tuple[str, Unit]:
    """The split that the user or an earlier run gave a unit, or "free"; and the images that can lie there."""
    marked = [entry for entry in unit if entry.row.split == "validation"]
    if unit[0].row.split == "test" or len(marked) == len(unit):
        return str(unit[0].row.split), unit
    for entry in marked:
        log.skip(entry.row.file, "for validation, but a copy of a training image or in its group.")
    if marked:
        return "train", [entry for entry in unit if entry.row.split != "validation"]
    return next(filter(None, map(earlier, unit)), "free"), unit


def _sizes(units: Sequence[Unit]) -> Counter[str]:
    """The images that show each class."""
    return Counter(name for unit in units for entry in unit for name in entry.classes)


def _hold_out(free: Sequence[Unit], trained: Counter[str], validated: Counter[str], share: float) -> set[int]:
    """The numbers of the free units that bring each class's validation images nearest to their share.

    Every class stays in training, and is also held out if it can be.
    """
    trained = trained + _sizes(free)
    wanted = {label: max(round(share * (count + validated[label])), 1) for label, count in trained.items()}
    chosen = set()

    def is_nearer(sizes: Counter[str]) -> bool:
        gaps = [(wanted[label] - validated[label], size) for label, size in sizes.items()]
        return sum(abs(gap - size) - abs(gap) for gap, size in gaps) < 0

    def is_first_of_a_class(sizes: Counter[str]) -> bool:
        return any(not validated[label] for label in sizes)

    smallest_first = sorted(range(len(free)), key=lambda number: len(free[number]))
    for helps, order in ((is_nearer, range(len(free))), (is_first_of_a_class, smallest_first)):
        for number in order:
            sizes = _sizes([free[number]])
            if number not in chosen and helps(sizes) and all(trained[label] > sizes[label] for label in sizes):
                chosen.add(number)
                trained.subtract(sizes)
                validated.update(sizes)
    return chosen
