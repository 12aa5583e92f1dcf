"""Divide images between training and validation: by class, by a seed, and with nothing related on both sides."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from .copies import components
from .entries import Entry
from .finding import Skip

Unit = list[Entry]  # images that must share a split, since they are copies or belong to one group
Earlier = Callable[[Entry], str | None]  # the split that an earlier run gave an image

_MAX_SHARING_GROUPS = 2
_KEPT_FIRST = {"test": 0, "train": 1, None: 1, "validation": 2}  # among identical pictures


def divide(
    entries: Sequence[Entry], copies: np.ndarray, validation: float, seed: int, earlier: Earlier, skip: Skip
) -> list[tuple[str, Unit]]:
    """Each unit of images that stay, with its split. A class without validation images gives up that share of its own.

    `copies` holds the (pairs, 2) indices of entries that show one picture.
    """

    def leave_out(entry: Entry, reason: str) -> None:
        skip(Path(entry.file), reason)

    units = [_kept_apart(unit, leave_out) for unit in _units(entries, copies)]
    units = _of_trainable_classes(units, 2 if validation else 1, leave_out)
    given = {entry.label for unit in units for entry in unit if entry.split == "validation"}
    sides: dict[str, list[Unit]] = {"train": [], "validation": [], "test": [], "free": []}
    for unit in units:
        side, unit = _bound_side(unit, earlier, leave_out)
        may_move = side == "free" and given.isdisjoint(entry.label for entry in unit)
        sides["train" if side == "free" and not may_move else side].append(unit)

    def lot(unit: Unit) -> bytes:  # drawn from the pictures, so neither names nor their order decide the split
        return min(hashlib.sha256(str(seed).encode() + entry.digest).digest() for entry in unit)

    free = sorted(sides.pop("free"), key=lot)
    held_out = _hold_out(free, _sizes(sides["train"]), _sizes(sides["validation"]), validation) if validation else ()
    for number, unit in enumerate(free):
        sides["validation" if number in held_out else "train"].append(unit)
    return [(split, unit) for split, units in sides.items() for unit in units]


def _units(entries: Sequence[Entry], copies: np.ndarray) -> list[Unit]:
    entries = _without_groups_of_blanks(entries)
    first: dict[object, int] = {}
    links = [
        (earliest, number)
        for number, entry in enumerate(entries)
        for key in (entry.digest, *entry.groups)
        if (earliest := first.setdefault(key, number)) != number
    ]
    pairs = np.concatenate([copies, np.array(links, copies.dtype).reshape(-1, 2)])
    units: defaultdict[int, Unit] = defaultdict(list)
    for entry, unit in zip(entries, components(len(entries), pairs).tolist(), strict=True):
        units[unit].append(entry)
    return list(units.values())


def _without_groups_of_blanks(entries: Sequence[Entry]) -> list[Entry]:
    """A picture that many groups share, such as a black frame, does not make them one."""
    holders = Counter(digest for digest, _ in {(entry.digest, entry.groups) for entry in entries if entry.groups})
    return [entry._replace(groups=()) if holders[entry.digest] > _MAX_SHARING_GROUPS else entry for entry in entries]


def _kept_apart(unit: Unit, leave_out: Callable[[Entry, str], None]) -> Unit:
    """One of each picture that has one class, and beside a test image only test images."""
    if len(unit) == 1:
        return unit if unit[0].label else []
    labels: defaultdict[bytes, set[str | None]] = defaultdict(set)
    for entry in unit:
        labels[entry.digest].add(entry.label)
    tested = next((entry for entry in unit if entry.split == "test"), None)
    tested_groups = {group: entry for entry in unit if entry.split == "test" for group in entry.groups}
    kept: dict[bytes, Entry] = {}
    for entry in sorted(unit, key=lambda entry: _KEPT_FIRST[entry.split]):
        if entry.label is None:  # it has been listed
            continue
        if tested and entry.split != "test":
            relative = next((tested_groups[group] for group in entry.groups if group in tested_groups), None)
            if relative:
                leave_out(entry, f"in the group of a test image ({relative.file}).")
            else:
                leave_out(
                    entry, f"a copy of a test image{', or in its group' if entry.groups else ''} ({tested.file})."
                )
        elif len(labels[entry.digest] - {None}) > 1:
            leave_out(entry, "the same picture is in another class.")
        elif (twin := kept.setdefault(entry.digest, entry)) is not entry:
            leave_out(entry, f"a copy of a picture that is kept ({twin.file}).")
    return list(kept.values())


def _of_trainable_classes(units: list[Unit], fewest: int, leave_out: Callable[[Entry, str], None]) -> list[Unit]:
    counts = Counter((entry.label, entry.split or "train") for unit in units for entry in unit)
    kept = []
    for unit in units:
        members = []
        for entry in unit:
            if not counts[entry.label, "train"]:
                leave_out(entry, "its class has no training images.")
            elif counts[entry.label, "train"] + counts[entry.label, "validation"] < fewest:
                leave_out(entry, "its class has too few images.")
            else:
                members.append(entry)
        if members:
            kept.append(members)
    return kept


def _bound_side(unit: Unit, earlier: Earlier, leave_out: Callable[[Entry, str], None]) -> tuple[str, Unit]:
    """The split that the user or an earlier run gave a unit, or "free"; and the images that can lie there."""
    if unit[0].split == "test":
        return "test", unit
    sides = ["validation" if entry.split == "validation" else earlier(entry) for entry in unit]
    is_given = any(entry.split == "validation" for entry in unit)
    if "validation" not in sides:
        return "train" if "train" in sides else "free", unit
    if "train" not in sides and not (is_given and any(entry.split != "validation" for entry in unit)):
        return "validation", unit
    for entry, side in zip(unit, sides, strict=True):
        if side == "validation":
            leave_out(entry, "for validation, but a copy of a training image or in its group.")
    return "train", [entry for entry, side in zip(unit, sides, strict=True) if side != "validation"]


def _sizes(units: Sequence[Unit]) -> Counter[str | None]:
    return Counter(entry.label for unit in units for entry in unit)


def _hold_out(
    free: Sequence[Unit], trained: Counter[str | None], validated: Counter[str | None], share: float
) -> set[int]:
    """The numbers of the free units that bring each class's validation images nearest to their share."""
    trained = trained + _sizes(free)
    wanted = {label: max(round(share * (count + validated[label])), 1) for label, count in trained.items()}
    chosen = set()

    def is_nearer(sizes: Counter[str | None]) -> bool:
        gaps = [(wanted[label] - validated[label], size) for label, size in sizes.items()]
        return sum(abs(gap - size) - abs(gap) for gap, size in gaps) < 0

    def is_first_of_a_class(sizes: Counter[str | None]) -> bool:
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
