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
from .entries import Entry, read_entry, unlabelled
from .finding import Skip
from .images import UnreadableImageError, read_image
from .masks.among_classes import without_masks
from .masks.painting import Painting, read_painting, with_every_class_in_training
from .masks.pairing import MASKS, find_pairs
from .prepared import CLASS_MAP, SKIPPED, earlier_splits, file_name, is_own, read_record, write_record
from .source.labelling import Source, read_source
from .source.reading import Reading
from .splitting import divide
from .threads import in_threads

DEFAULT_SHARE = 0.2
_FEWEST_MASKS_TO_SPLIT = 5


@dataclass
class Prepared:
    classes: dict[str, Counter[str]] = field(default_factory=dict)  # in output order, with the images in each split
    channels: int = 1
    white_level: int | None = None
    converted: int = 0
    skipped: Counter[str] = field(default_factory=Counter)  # by reason
    conclusions: list[str] = field(default_factory=list)
    painting: Painting | None = None  # with masks, whose photos all count as one class

    @property
    def images(self) -> Counter[str]:
        return sum(self.classes.values(), Counter())


def prepare(
    source: Path,
    out: Path,
    reading: Reading,
    *,
    validation: float | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> Prepared:
    """Write OUT/SPLIT/CLASS/IMAGE, the class map and the list of what was skipped. `source` is only read.

    With masks, each split has the two folders `images` and `masks` in place of the classes.
    """
    if validation == 0 and not reading.masks:
        raise ValueError("train.py needs validation images. Give --validation a share above 0, such as 0.2.")
    if reading.ignored_paints and not reading.masks:
        raise ValueError("--ignore names a colour or value in masks. Add --masks, or for a table use --ignore-column.")
    sources = [source, *reading.masks]
    _check_places(sources, out, overwrite)
    result = Prepared()
    with staged(out) as draft:
        draft.mkdir()
        with (draft / SKIPPED).open("w", encoding="utf-8", errors="backslashreplace") as log:

            def skip(path: Path, reason: str) -> None:
                result.skipped[reason.partition(" (")[0].rstrip(".")] += 1
                print(f"{path}: {reason}", file=log)

            pairs = find_pairs(source, reading, skip) if reading.masks else []
            labelled = Source([pair.photo for pair in pairs], [], True) if pairs else read_source(source, reading, skip)
            _check_no_link_leads_into(out, labelled)
            result.conclusions = labelled.conclusions
            entries, copies = _read(labelled, draft, skip)
            if pairs:
                result.painting = painting = read_painting(pairs, entries, reading, skip)
                entries = [entry if entry.file in painting.pixels else unlabelled(entry) for entry in entries]
                result.conclusions += painting.conclusions
            else:
                entries = without_masks(entries, labelled.classes_are_certain, skip)
            share = _default_share(entries, has_masks=bool(pairs)) if validation is None else validation
            groups = [*reading.group_columns, reading.group_level]
            division = {"validation": share, "seed": seed, "groups": [name for name in groups if name]}
            is_repeated = read_record(out).get("division", division) == division
            if not is_repeated:
                result.conclusions.append("Split: drawn anew, since the seed, the share or the groups have changed.")
            earlier = earlier_splits(out) if is_repeated else lambda entry: None
            units = divide(entries, copies, share, seed, earlier, skip)

        if result.painting:
            units = with_every_class_in_training(units, result.painting)
        placed = [(split, entry) for split, unit in units for entry in unit]
        _describe(placed, result)
        if not result.painting:
            _check_classes(result, source)
            _check_spellings(result, ignores_case=(draft / SKIPPED.upper()).exists())
        for _, job in in_threads(partial(_place, draft, result), placed, "Writing"):
            job.result()
        names, paints, _ = result.painting.legend if result.painting else (list(result.classes), [], [])
        (draft / CLASS_MAP).write_text("".join(f"{name}\n" for name in names), encoding="utf-8")
        facts = {"division": division, "channels": result.channels, "white_level": result.white_level, "paints": paints}
        write_record(draft, [unit for _, unit in units], **facts)
        _check_places(sources, out, overwrite)  # a long run leaves time for files to arrive
    return result


def _default_share(entries: Sequence[Entry], has_masks: bool) -> float:
    """A painted image is dear, and a segmenter chooses nothing on validation images. They only give it a score."""
    splits = [entry.split for entry in entries if entry.label]
    return 0.0 if has_masks and ("test" in splits or len(splits) < _FEWEST_MASKS_TO_SPLIT) else DEFAULT_SHARE


def _check_places(sources: Sequence[Path], out: Path, overwrite: bool) -> None:
    """The photos' folder comes first, and then any places of masks."""
    if not sources[0].is_dir():
        raise FileNotFoundError(f"There is no folder {sources[0]}. Give the one that holds the images.")
    for source in sources:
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
    return entries, copies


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
    if result.painting:
        (root / split / MASKS).mkdir(exist_ok=True)
        result.painting.write_clean_mask(entry.file, root / split / MASKS / file_name(entry, ".png"))
    if entry.suffix is None:
        channels = 4 if result.channels == 4 else entry.channels
        read_image(file, channels, result.white_level).save(target, compress_level=1)
        return
    try:
        target.hardlink_to(file.resolve())
    except OSError:  # another file system, or one without links
        shutil.copyfile(file, target)
