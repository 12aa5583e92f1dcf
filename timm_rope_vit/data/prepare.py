"""Turn a source's rows into a folder that timm's train.py reads as `predict` would."""

import json
import shutil
import tempfile
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from timm.utils import natural_key

from ..system.outputs import Outputs, digest_of
from ..system.threads import in_threads
from ..system.wording import listed
from .dataset import Dataset
from .duplicates import THUMBNAIL_SHAPE, find_duplicates
from .entries import Entry, read_entry
from .errors import RefusedImageError, UnreadableImageError
from .images import as_shown, opened
from .levels import levels_of
from .masks.files import write_mask
from .masks.mask_set import MaskSet, survey_masks
from .prepared import (
    CLASS_MAP,
    MANIFEST,
    RECORD,
    SKIPPED,
    copy_of,
    earlier_splits,
    ids_ever_in,
    is_untouched_since_format_3,
    mask_of_copy,
    read_record,
)
from .readers.manifest import write_manifest
from .readers.options import Log, SourceOptions
from .readers.pairing import base_names
from .readers.source import read_source
from .rows import Row
from .splitting import Unit, divide

DEFAULT_SHARE = 0.2
FEWEST_MASKS_TO_SPLIT = 25  # a painted image is dear, so `fit` trains on all of fewer, and cross-validates
_MASK_OPTIONS = ("ignore", "background", "binary", "labels")
_MIN_SHARE_OF_MASKS = 0.2  # of all images; fewer are a coincidence of names


@dataclass(frozen=True)
class Written:
    dataset: Dataset
    counts: dict[str, Counter[str]]  # for each class, the images in each split that show it
    shares: list[float]  # with masks, each class's share of all pixels
    converted: int
    log: Log


def write_dataset(
    source: Path, out: Path, options: SourceOptions, validation: float | None, seed: int, overwrite: bool
) -> Written:
    """Write OUT/SPLIT/CLASS/IMAGE, or OUT/SPLIT/images and masks, with their manifest. `source` is only read."""
    for place in (place for place in (source, *map(Path, options.masks)) if place.is_dir()):
        if out.resolve().is_relative_to(place.resolve()) or place.resolve().is_relative_to(out.resolve()):
            raise ValueError(f"One of {place} and {out} lies within the other. Choose a folder beside the source.")
    if source.name == MANIFEST and not set(options.given()) & set(_MASK_OPTIONS):  # it lists the original masks
        options = replace(options, **read_record(source.parent).get("mask_options", {}))
    log = Log()
    rows = _with_some_for_training(read_source(source, options, log), log)

    def is_spare(file: Path) -> bool:
        return file.resolve() == source.resolve() or is_untouched_since_format_3(out, file)

    outputs = Outputs("a data set", overwrite, (file for row in rows for file in (row.file, *row.masks)), is_spare)
    with outputs.writing(outputs.folder(out)) as draft:
        draft.mkdir()
        entries, duplicates = _read(rows, draft, log)
        masks, pixels = None, dict[str, np.ndarray]()
        if any(row.masks for row in rows):
            masks, pixels = survey_masks([entry.row for entry in entries if entry.row.masks], options, log)
            entries = [_with_painted_classes(entry, masks, pixels, log) for entry in entries]
        elif not options.pattern:
            _check_no_masks_among(entries, are_classes_certain=bool(options.class_level or options.labels))
        division = {"validation": _share(validation, entries, masks), "seed": seed}
        is_repeated = division.items() <= read_record(out).get("division", division).items()
        if not is_repeated:
            log.conclude("Split: drawn anew, since the seed or the share has changed.")
        earlier = earlier_splits(out) if is_repeated and source.is_dir() else lambda entry: None
        units = divide(entries, duplicates, division["validation"], seed, earlier, log)

        placed = [entry._replace(row=_as_placed(entry, split, unit)) for split, unit in units for entry in unit]
        written = _described(placed, masks, pixels, log)
        _check_classes(written, source, bool(division["validation"]), ignores_case=_ignores_case(draft))
        for _, job in in_threads(partial(_place, draft, written.dataset), placed, "Writing"):
            job.result()
        ever = {own: ids_ever_in(out, own) | ids_ever_in(draft, own) for own in ("train", "validation")}
        _write_lists(
            draft, written, placed, options, division=division, ever={own: sorted(ids) for own, ids in ever.items()}
        )
    return written


def _with_some_for_training(rows: list[Row], log: Log) -> list[Row]:
    """Validation images may stand in for training images, but test images never do."""
    splits = {row.split or "train" for row in rows if row.is_labelled}
    if splits == {"test"}:
        raise ValueError(
            f"Every labelled image is a test image, and those are never trained on. {' '.join(log.conclusions)} "
            "Add the training images, or pass train=NAME if that folder, table or value is for training."
        )
    if "validation" not in splits or "train" in splits:
        return rows
    log.conclude("Split: none are for training, so those for validation are divided.")
    return [row._replace(split=None) if row.split == "validation" else row for row in rows]


def _read(rows: Sequence[Row], scratch: Path, log: Log) -> tuple[list[Entry], np.ndarray]:
    """Decode the images. Returns their entries, and the (pairs, 2) indices of those that show one picture."""
    entries = []
    with tempfile.TemporaryFile(dir=scratch) as thumbnails:  # 3 KB each, of which few are read again
        for row, job in in_threads(read_entry, rows, "Reading"):
            try:
                entry, thumbnail = job.result()
            except RefusedImageError:
                raise
            except UnreadableImageError as error:
                log.skip(row.file, error.reason)
            else:
                entries.append(entry)
                thumbnails.write(thumbnail)
        if not entries:
            return [], np.empty((0, 2), int)
        thumbnails.flush()
        mapped = np.memmap(thumbnails, np.uint8, "r", shape=(len(entries), *THUMBNAIL_SHAPE))
        return entries, find_duplicates([entry.fingerprint for entry in entries], mapped)


def _with_painted_classes(entry: Entry, masks: MaskSet, pixels: dict[str, np.ndarray], log: Log) -> Entry:
    classes = tuple(masks.names[index] for index in np.flatnonzero(pixels.get(entry.row.file, ())))
    if entry.row.masks and not classes:
        log.skip(entry.row.file, "nothing is painted in its mask.")
    return entry._replace(classes=classes)


def _check_no_masks_among(entries: Sequence[Entry], are_classes_certain: bool) -> None:
    """Stop at many flat images that have the size and the name of a photo, unless they surely are another class."""

    def keys(entry: Entry) -> list[tuple[object, ...]]:
        label = entry.row.label if are_classes_certain else None
        return [(name, entry.size, label) for name in base_names(Path(entry.row.file))]

    photos = {key: entry.row.file for entry in entries if not entry.is_flat for key in keys(entry)}
    pairs = {own.row.file: photos[key] for own in entries if own.is_flat for key in keys(own) if key in photos}
    if pairs and len(pairs) >= _MIN_SHARE_OF_MASKS * len(entries):
        mask, photo = min(pairs.items())
        only_photos = (
            f"pattern='[.]{Path(photo).suffix[1:]}$'" if Path(mask).suffix != Path(photo).suffix else "`pattern`"
        )
        raise ValueError(
            f"{mask} looks like a mask of {photo}, and so do many others. For a segmenter, pass `masks` with their "
            f"folder or files. For a classifier, pass {only_photos} to match only the images that you mean."
        )


def _share(validation: float | None, entries: Sequence[Entry], masks: MaskSet | None) -> float:
    if validation is not None and not (0 < validation < 1 or (masks and validation == 0)):
        raise ValueError(f"`validation` must be a share such as 0.2, not {validation}. Only a segmenter needs none.")
    splits = [entry.row.split for entry in entries if entry.classes]
    needs_none = masks and ("test" in splits or len(splits) < FEWEST_MASKS_TO_SPLIT)
    return validation if validation is not None else 0.0 if needs_none else DEFAULT_SHARE


def _as_placed(entry: Entry, split: str, unit: Unit) -> Row:
    """The unit becomes one group, which has the name of a group in it or of its first picture."""
    first = unit[0].row
    group = (first.group if first.groups else f"like {first.file}",) if len(unit) > 1 or first.groups else ()
    return entry.row._replace(split=split, groups=group)


def _described(placed: Sequence[Entry], masks: MaskSet | None, pixels: dict[str, np.ndarray], log: Log) -> Written:
    labels = sorted({name for entry in placed for name in entry.classes})
    counts = {name: Counter[str]() for name in (masks.names if masks else sorted(labels, key=natural_key))}
    for entry in placed:
        for name in entry.classes:
            counts[name][str(entry.row.split)] += 1
    channels = max((entry.channels for entry in placed), default=1)
    if levels := levels_of((entry.spread for entry in placed), stretches_fractions=True):
        log.conclude(
            f"Pixels: {levels.black:,g} is black and {levels.white:,g} is white in every image of more than 8 bits."
        )
    if channels == 4:
        log.conclude("Pixels: the fourth band is kept, as a fourth channel.")
    painted = np.sum([pixels[entry.row.file] for entry in placed], axis=0) if masks and placed else np.empty(0)
    shares = painted / max(sum(entry.size[0] * entry.size[1] for entry in placed), 1)
    dataset = Dataset([entry.row for entry in placed], list(counts), masks, channels, levels)
    return Written(dataset, counts, shares.tolist(), sum(entry.suffix is None for entry in placed), log)


def _check_classes(written: Written, source: Path, holds_out: bool, ignores_case: bool) -> None:
    counts, masks = written.counts, written.dataset.masks
    reasons = "".join(f" Skipped {count}: {reason}." for reason, count in written.log.reasons().most_common(3))
    untrained, unvalidated = ([name for name in counts if not counts[name][split]] for split in ("train", "validation"))
    if (trained := len(counts) - len(untrained)) < 2:
        remedy = "Give the folder that holds one subfolder per class, or `labels` with a table. Each needs two images."
        if masks:
            remedy = "Transparent pixels count as unpainted, so paint some of the background too, in its own colour."
        raise ValueError(f"Training needs two classes, but {source} has {trained}. {remedy}{reasons}")
    if holds_out and len(unvalidated) == len(counts) and not masks:
        raise ValueError(
            f"No image of {source} can be held out for validation, since those of each class are copies or in one "
            f"group. Add images of other patients or scenes, or pass no_groups=True if they are unrelated.{reasons}"
        )
    if untrained:
        warnings.warn(
            f"No training mask has these classes, so they will not be found: {listed(untrained)}.", stacklevel=2
        )
    elif holds_out and unvalidated:
        warnings.warn(
            f"Too few unrelated images to hold any out show these classes: {listed(unvalidated)}. "
            "Add some, or the validation score says nothing of that.",
            stacklevel=2,
        )
    spellings: dict[str, str] = {}
    for name in counts:  # Cat and cat are a slip, but A and a may be two classes where the file system allows
        if (other := spellings.setdefault(name.casefold(), name)) != name and (len(name) > 1 or ignores_case):
            raise ValueError(
                f"{other!r} and {name!r} would be two classes. If they are one, spell them alike; "
                "if not, let their names differ by more than case."
            )


def _ignores_case(folder: Path) -> bool:
    (folder / SKIPPED).touch()
    return (folder / SKIPPED.upper()).exists()


def _place(root: Path, dataset: Dataset, entry: Entry) -> None:
    """Link a file that train.py reads as `predict` does, and save any other as a PNG file."""
    file, copy = Path(entry.row.file), root / copy_of(entry)
    copy.parent.mkdir(parents=True, exist_ok=True)
    if dataset.masks:
        mask_of_copy(copy).parent.mkdir(exist_ok=True)
        write_mask(dataset.masks.read(entry.row), dataset.masks.values, mask_of_copy(copy))
    if entry.suffix is None:
        with opened(file) as stored:
            shown = as_shown(stored, 4 if dataset.channels == 4 else entry.channels, dataset.levels)
        shown.save(copy, compress_level=1)
        return
    try:
        copy.hardlink_to(file.resolve())
    except OSError:  # another file system, or one without links
        shutil.copyfile(file, copy)


def _write_lists(
    folder: Path, written: Written, placed: Sequence[Entry], options: SourceOptions, **record: object
) -> None:
    dataset = written.dataset
    skipped = "".join(f"{file}: {reason}\n" for file, reason in written.log.skipped)
    (folder / SKIPPED).write_text(skipped, encoding="utf-8", errors="backslashreplace")
    (folder / CLASS_MAP).write_text("".join(f"{name}\n" for name in dataset.classes), encoding="utf-8")
    copies = (entry.row._replace(file=copy_of(entry), original=entry.row.file) for entry in placed)
    write_manifest(folder / MANIFEST, sorted(copies, key=lambda row: natural_key(row.name)))
    record |= {"channels": dataset.channels, "manifest": digest_of(folder / MANIFEST)}
    if dataset.levels:
        record |= dataset.levels.as_options()
    if dataset.masks:
        tables = [
            str(file) for file in (Path(own).resolve() for own in options.labels) if file not in written.log.tables
        ]
        mask_options = {name: getattr(options, name) for name in _MASK_OPTIONS} | {"labels": tables}
        record |= {"paints": dataset.masks.values, "mask_options": mask_options}
    (folder / RECORD).write_text(json.dumps(record, indent=1))
