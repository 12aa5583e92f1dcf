"""Turn a download into a data set that timm's train.py reads as `predict` would."""

import shutil
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from timm.utils import natural_key

from ..system.staging import check_replaceable, staged
from .copies import THUMBNAIL_SHAPE, find_copies
from .entries import Entry, read_entry
from .finding import Skip
from .images import UnreadableImageError, read_image
from .masks import without_masks
from .prepared import CLASS_MAP, SKIPPED, earlier_splits, file_name, is_own, read_record, write_record
from .source.labelling import Source, read_source
from .source.reading import Reading
from .splitting import divide
from .threads import in_threads


@dataclass
class Prepared:
    classes: dict[str, Counter[str]] = field(default_factory=dict)  # in output order, with the images in each split
    channels: int = 1
    white_level: int | None = None
    converted: int = 0
    skipped: Counter[str] = field(default_factory=Counter)  # by reason
    conclusions: list[str] = field(default_factory=list)

    @property
    def images(self) -> Counter[str]:
        return sum(self.classes.values(), Counter())


def prepare(
    source: Path, out: Path, reading: Reading, *, validation: float = 0.2, seed: int = 0, overwrite: bool = False
) -> Prepared:
    """Write OUT/SPLIT/CLASS/IMAGE, the class map and the list of what was skipped. `source` is only read."""
    _check_places(source, out, overwrite)
    result = Prepared()
    with staged(out) as draft:
        draft.mkdir()
        with (draft / SKIPPED).open("w", encoding="utf-8", errors="backslashreplace") as log:

            def skip(path: Path, reason: str) -> None:
                result.skipped[reason.partition(" (")[0].rstrip(".")] += 1
                print(f"{path}: {reason}", file=log)

            labelled = read_source(source, reading, skip)
            _check_no_link_leads_into(out, labelled)
            result.conclusions = labelled.conclusions
            entries, copies = _read(labelled, draft, skip)
            groups = [*reading.group_columns, reading.group_level]
            division = {"validation": validation, "seed": seed, "groups": [name for name in groups if name]}
            is_repeated = read_record(out).get("division", division) == division
            if not is_repeated:
                result.conclusions.append("Split: drawn anew, since the seed, the share or the groups have changed.")
            earlier = earlier_splits(out) if is_repeated else lambda entry: None
            units = divide(entries, copies, validation, seed, earlier, skip)

        placed = [(split, entry) for split, unit in units for entry in unit]
        _describe(placed, result)
        _check_classes(result, source)
        _check_spellings(result, ignores_case=(draft / SKIPPED.upper()).exists())
        for _, job in in_threads(partial(_place, draft, result), placed, "Writing"):
            job.result()
        (draft / CLASS_MAP).write_text("".join(f"{name}\n" for name in result.classes), encoding="utf-8")
        write_record(draft, division, result.channels, result.white_level, [unit for _, unit in units])
        _check_places(source, out, overwrite)  # a long run leaves time for files to arrive
    return result


def _check_places(source: Path, out: Path, overwrite: bool) -> None:
    if not source.is_dir():
        raise FileNotFoundError(f"There is no folder {source}. Give one that holds a subfolder of images per class.")
    if out.resolve().is_relative_to(source.resolve()) or source.resolve().is_relative_to(out.resolve()):
        raise ValueError(f"One of {source} and {out} lies within the other. Choose a folder beside the source.")
    check_replaceable(out, "a data set", partial(is_own, out), overwrite)


def _check_no_link_leads_into(out: Path, source: Source) -> None:
    replaced = out.resolve()
    for image in source.images if out.exists() else ():
        if image.file.resolve().is_relative_to(replaced):
            raise ValueError(f"{image.file} is a link into {out}, which would be replaced. Choose a new folder.")


def _read(source: Source, scratch: Path, skip: Skip) -> tuple[list[Entry], np.ndarray]:
    """Decode the images. Returns their entries, and the (pairs, 2) indices of those that show one picture."""
    entries = []
    with tempfile.TemporaryFile(dir=scratch) as thumbnails:  # 3 KB each, of which few are read again
        for image, job in in_threads(read_entry, source.images, "Reading"):
            try:
                entry, thumbnail = job.result()
            except UnreadableImageError as error:
                if image.label is not None:  # the others have been listed
                    skip(image.file, error.reason)
            else:
                entries.append(entry)
                thumbnails.write(thumbnail)
        if not entries:
            return [], np.empty((0, 2), int)
        thumbnails.flush()
        mapped = np.memmap(thumbnails, np.uint8, "r", shape=(len(entries), *THUMBNAIL_SHAPE))
        copies = find_copies([entry.fingerprint for entry in entries], mapped)
    return without_masks(entries, source.classes_are_certain, skip), copies


def _describe(placed: Sequence[tuple[str, Entry]], result: Prepared) -> None:
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for split, entry in placed:
        counts[str(entry.label)][split] += 1
        result.channels = max(result.channels, entry.channels)
        result.converted += entry.suffix is None
    result.classes = {name: counts[name] for name in sorted(sorted(counts), key=natural_key)}
    result.white_level = max((entry.white_level for _, entry in placed if entry.white_level), default=None)
    if result.white_level:
        result.conclusions.append(f"Pixels: {result.white_level:,} is white in every image of more than 8 bits.")
    if result.channels == 4:
        result.conclusions.append("Pixels: the fourth band is kept, as a fourth channel.")


def _check_classes(result: Prepared, source: Path) -> None:
    reasons = "".join(f" Skipped {count}: {reason}." for reason, count in result.skipped.most_common(3))
    if len(result.classes) < 2:
        raise ValueError(
            f"Training needs two classes of two different images each, but {source} has {len(result.classes)}. "
            f"Give the folder that holds one subfolder per class, or --labels with a table.{reasons}"
        )
    if not result.images["validation"]:
        raise ValueError(
            f"No image of {source} can be held out for validation, since those of each class are copies or in one "
            f"group. Add images of other patients or scenes, or pass --no-groups if they are unrelated.{reasons}"
        )
    if lacking := [name for name, counts in result.classes.items() if not counts["validation"]]:
        warnings.warn(
            f"{len(lacking)} of the classes, such as {lacking[0]!r}, have too few unrelated images to hold any out. "
            "Add some, or the validation score says nothing of them.",
            stacklevel=2,
        )


def _check_spellings(result: Prepared, ignores_case: bool) -> None:
    """Cat and cat are a slip. The letters A and a may be two classes, where the file system can tell them apart."""
    spellings: dict[str, str] = {}
    for name in result.classes:
        other = spellings.setdefault(name.casefold(), name)
        if other != name and (len(name) > 1 or ignores_case):
            raise ValueError(
                f"{other!r} and {name!r} would be two classes. If they are one, spell them alike; "
                "if not, let their names differ by more than case."
            )


def _place(root: Path, result: Prepared, placed: tuple[str, Entry]) -> None:
    """Link a file that train.py reads as `predict` does, and save any other as a PNG file."""
    split, entry = placed
    folder = root / split / str(entry.label)
    folder.mkdir(parents=True, exist_ok=True)
    file, target = Path(entry.file), folder / file_name(entry, entry.suffix or ".png")
    if entry.suffix is None:
        channels = 4 if result.channels == 4 else entry.channels
        read_image(file, channels, result.white_level).save(target, compress_level=1)
        return
    try:
        target.hardlink_to(file.resolve())
    except OSError:  # another file system, or one without links
        shutil.copyfile(file, target)
