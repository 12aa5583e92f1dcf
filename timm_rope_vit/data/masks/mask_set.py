"""The classes of a set of masks, and each mask as a map of them.

A lossless mask is exact: each value or colour is a class. Only a JPEG or a visibly smoothed mask is snapped to its
colours. Where the values have two readings, the user is asked.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ...system.threads import in_threads
from ...system.wording import counted, listed
from ..errors import UnreadableImageError
from ..labels import as_line
from ..readers.options import Log, SourceOptions
from ..rows import Row
from .census import REACH, Census, meant_keys
from .doubts import check_one_reading, void_values
from .files import read_mask
from .names import read_names
from .polygons import BACKGROUND
from .values import TRANSPARENT, UNPAINTED, MaskValue, distances

_MIN_BLENDS = 3  # fewer may be outlines that someone painted
_MIN_MEANT_SHARE = 0.5  # of the pixels; a photo has less
_LABELME_NAMES = {"_background_": BACKGROUND, "__ignore__": None}


@dataclass(frozen=True)
class MaskSet:
    names: list[str]
    values: list[MaskValue]
    class_of: Mapping[int | str, int]  # by key, or by name in the masks that have names of their own
    blurred: Collection[str] = field(default_factory=frozenset)  # the files that are snapped
    otherwise: int = UNPAINTED  # the class of any other key

    @classmethod
    def of_values(cls, names: list[str], values: list[MaskValue], ignore: Sequence[str] = ()) -> "MaskSet":
        """For masks that we wrote."""
        ignored = list(map(MaskValue.parse, ignore))
        return cls(
            names, values, {own.key: i for i, own in enumerate(values) if not any(map(own.is_meant_by, ignored))}
        )

    def read(self, row: Row) -> np.ndarray:
        """(height, width): each pixel's class, or `UNPAINTED`. Several masks are the objects of one class."""
        joined = None
        for file in row.masks:
            mask = read_mask(file, row.file)
            keys, places = np.unique(mask.keys, return_inverse=True)
            classes = self.classes_of(keys.tolist(), mask.names, file in self.blurred)[places].reshape(mask.keys.shape)
            joined = classes if joined is None else np.maximum(joined, classes)
        assert joined is not None
        return joined

    def classes_of(self, keys: list[int], names: Mapping[int, str], is_blurred: bool) -> np.ndarray:
        known = [key for key in self.class_of if isinstance(key, int)]
        if is_blurred and keys:
            gaps = distances(keys, known)
            nearest = np.array([self.class_of[key] for key in known])[gaps.argmin(axis=1)]
            is_near = gaps.min(axis=1) <= (REACH if self.otherwise == UNPAINTED else gaps.min(axis=1).max() / 2)
            classes = np.where(is_near, nearest, self.otherwise)
        else:
            classes = np.array([self.class_of.get(names.get(key, key), self.otherwise) for key in keys])
        return np.where(np.equal(keys, TRANSPARENT), UNPAINTED, classes).astype(np.uint8)


def survey_masks(
    rows: Sequence[Row], options: SourceOptions, log: Log, known: Sequence[MaskValue] = ()
) -> tuple[MaskSet, dict[str, np.ndarray]]:
    """The set, and for each photo the pixels of each class. `known` values are classes, such as a model's."""
    censuses = _censuses(rows)
    is_smoothed = len(set().union(*(own.blends for own in censuses.values() if not own.is_lossy))) >= _MIN_BLENDS
    blurred = {
        file for (_, file), own in censuses.items() if own.is_lossy or (is_smoothed and own.blends and not own.names)
    }
    if blurred:
        log.conclude(
            f"Masks: the stray colours in {counted(len(blurred), 'JPEG or smoothed mask')} count as the nearest class."
        )
    ignored = list(map(MaskValue.parse, options.ignore))
    background = MaskValue.parse(str(options.background)) if options.background is not None else None
    if not options.binary and background is None and Path(rows[0].masks[0]).parent.name == "SegmentationObject":
        raise ValueError("These masks number objects. Give `masks` SegmentationClass, or pass binary=True.")
    if options.binary:
        mask_set = _binary_set(censuses.values(), blurred, background or MaskValue(0), ignored)
    else:
        names = read_names(rows, options, log) | ({background: BACKGROUND} if background else {})
        is_settled = background is not None or bool(options.labels)
        mask_set = _set_of_classes(censuses, blurred, names, ignored, known, is_settled, log)

    pixels = {row.file: np.zeros(UNPAINTED + 1) for row in rows}
    for (photo, file), own in censuses.items():
        classes = mask_set.classes_of(list(own.pixels), own.names, file in blurred)
        pixels[photo] += np.bincount(classes, list(own.pixels.values()), UNPAINTED + 1)
    return mask_set, {photo: counts[: len(mask_set.names)] for photo, counts in pixels.items()}


def _censuses(rows: Sequence[Row]) -> dict[tuple[str, str], Census]:
    """By photo and mask. One that cannot be used is an error, since each is dear."""
    censuses, failures = {}, []
    pairs = [(row.file, mask) for row in rows for mask in row.masks]
    for pair, job in in_threads(lambda pair: Census.of(read_mask(*pair[::-1])), pairs, "Reading masks"):
        try:
            censuses[pair] = job.result()
        except UnreadableImageError as error:
            failures.append(str(error))
    if failures:
        raise ValueError(f"{len(failures)} of the masks cannot be used. {' '.join(failures[:5])}")
    return censuses


def _binary_set(
    censuses: Collection[Census], blurred: set[str], background: MaskValue, ignored: list[MaskValue]
) -> MaskSet:
    class_of: dict[int | str, int] = {BACKGROUND: 0, "_background_": 0, background.key: 0}
    class_of |= {own.key: UNPAINTED for own in ignored}
    for key, index in (item for census in censuses for item in census.indices.items()):
        value = MaskValue.of_key(key, index)
        class_of |= {key: 0} if value.is_meant_by(background) else {}
        class_of |= {key: UNPAINTED} if any(map(value.is_meant_by, ignored)) else {}
    return MaskSet([BACKGROUND, "foreground"], [MaskValue(0), MaskValue(255)], class_of, blurred, otherwise=1)


def _set_of_classes(
    censuses: Mapping[tuple[str, str], Census],
    blurred: set[str],
    names: dict[MaskValue, str],
    ignored: list[MaskValue],
    known: Sequence[MaskValue],
    is_settled: bool,
    log: Log,
) -> MaskSet:
    if own_names := {name for census in censuses.values() for name in census.names.values()}:
        return _set_of_names(own_names, censuses)
    values = _values_in(censuses, blurred, [*names, *ignored, *known])
    for asked in ignored:
        if not any(value.is_meant_by(asked) for value in values):
            raise ValueError(f"The masks have no {asked} to `ignore`. They have {listed(values)}.")
    stated = [value for value in values if any(map(value.is_meant_by, (*names, *ignored, *known)))]
    void = [value for value in void_values(values, list(censuses.values())) if value not in stated]
    if void:
        log.conclude(f"Masks: {void[0]} is unpainted, as in VOC. If it is a class, name it in a table of labels.")
    unpainted = void + [value for value in values if any(map(value.is_meant_by, ignored))]
    values = [value for value in values if value not in unpainted]
    check_one_reading(values, stated, list(censuses.values()), is_settled)
    if names and is_settled and not any(value.is_meant_by(own) for value in values for own in names):
        raise ValueError(f"None of the masks' values is among those named. They are {listed(values)}. Correct that.")

    def name_of(value: MaskValue) -> str:
        rows = sorted(filter(value.is_meant_by, names), key=lambda row: row.key != value.key)
        return names[rows[0]] if rows else str(value)

    firsts: dict[str, MaskValue] = {}  # values of one name are one class
    for value in values:
        firsts.setdefault(name_of(value), value)
    class_of: dict[int | str, int] = {value.key: list(firsts).index(name_of(value)) for value in values}
    return MaskSet(list(firsts), list(firsts.values()), class_of | {own.key: UNPAINTED for own in unpainted}, blurred)


def _set_of_names(own_names: set[str], censuses: Mapping[tuple[str, str], Census]) -> MaskSet:
    """Each file numbers its classes in its own way, so they are matched by name."""
    if unnamed := [file for (_, file), census in censuses.items() if not census.names]:
        raise ValueError(f"Some masks name their classes, but {unnamed[0]} does not. Give `masks` one kind.")
    meanings = {name: _LABELME_NAMES.get(name, as_line(name)) for name in own_names}
    names = [BACKGROUND, *sorted(set(filter(None, meanings.values())) - {BACKGROUND})]
    if len(names) > UNPAINTED:
        raise ValueError(
            f"The masks have {len(names):,} classes, but there may be {UNPAINTED}. Pass binary=True, or join some."
        )
    class_of: dict[int | str, int] = {name: names.index(meant) for name, meant in meanings.items() if meant}
    return MaskSet(names, list(map(MaskValue, range(len(names)))), class_of)


def _values_in(
    censuses: Mapping[tuple[str, str], Census], blurred: set[str], stated: Sequence[MaskValue]
) -> list[MaskValue]:
    """All values of the exact masks, and the meant ones of the others. Palettes count only if they all agree."""
    inexact = [census for (_, file), census in censuses.items() if file in blurred]
    keys = list({key: None for (_, file), census in censuses.items() if file not in blurred for key in census.pixels})
    if inexact:
        keys += [
            own.key for own in stated if own.key not in keys and any(own.key in census.pixels for census in inexact)
        ]
        keys += meant_keys(inexact, keys[:UNPAINTED])
        sample = inexact[0].pixels
        is_near = distances(list(sample), keys[:UNPAINTED] or [0]).min(axis=1) <= REACH / 2
        if not keys or np.average(is_near, weights=list(sample.values())) < _MIN_MEANT_SHARE:
            raise ValueError(
                f"The masks have {len(sample):,} colours, as photos do. Give the photos first, and to `masks` images "
                "with one flat colour for each class."
            )
    places = {place for census in censuses.values() for place in census.indices.items()}
    index_of = dict(places)
    if len(set(index_of.values())) < len(places) or len(index_of) < len(places) or not index_of.keys() >= set(keys):
        index_of = {}
    values = [MaskValue.of_key(key, index_of.get(key)) for key in keys[: 4 * UNPAINTED]]
    return sorted(values, key=lambda value: (value.value is None, value.value, value.key))
