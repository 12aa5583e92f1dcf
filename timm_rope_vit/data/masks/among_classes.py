"""Tell segmentation masks from photos, so that they become neither a class nor images of one."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ..entries import Entry, unlabelled
from ..finding import Skip

_MIN_SHARE = 0.2  # of all images; fewer are a coincidence of names
_CLASS_SHARE = 0.9


def without_masks(entries: list[Entry], classes_are_certain: bool, skip: Skip) -> list[Entry]:
    """Take the label from each mask that lies in its photo's class, and stop at a class that is made of masks."""
    photo_of = _photos_of_masks(entries)
    if not classes_are_certain:
        _check_classes(entries, photo_of)
    if len(photo_of) < _MIN_SHARE * len(entries):
        return entries
    masks = {mask for mask, photo in photo_of.items() if mask.label and mask.label == photo.label}
    for mask in filter(masks.__contains__, entries):
        skip(Path(mask.file), f"a mask of another image ({photo_of[mask].file}).")
    return [unlabelled(entry) if entry in masks else entry for entry in entries]


def _photos_of_masks(entries: list[Entry]) -> dict[Entry, Entry]:
    """A flat image is a mask of a photo that has its size and its name. One of its own class comes first."""
    photos: dict[tuple[object, ...], Entry] = {}
    for entry in entries:
        if not entry.is_flat:
            for name in _names(entry):
                photos[name, entry.size, entry.label] = photos[name, entry.size] = entry
    found = {}
    for entry in entries:
        if entry.is_flat:
            keys = [(name, entry.size, *label) for label in ([entry.label], []) for name in _names(entry)]
            if photo := next((photos[key] for key in keys if key in photos), None):
                found[entry] = photo
    return found


def _names(entry: Entry) -> Iterator[str]:
    """Its stem, and that without a first or last word, as in `7_mask` or `img_7`."""
    stem = Path(entry.file).stem
    yield stem
    for affix in (r"[\W_][A-Za-z][A-Za-z0-9]*$", r"^[A-Za-z]+[\W_]"):
        if (rest := re.sub(affix, "", stem)) != stem:
            yield rest


def _check_classes(entries: list[Entry], photo_of: dict[Entry, Entry]) -> None:
    sizes = Counter(entry.label for entry in entries)
    masks: Counter[str | None] = Counter(
        mask.label for mask, photo in photo_of.items() if mask.label and mask.label != photo.label
    )
    remedy = (
        "For a segmenter, pass --masks with their folder. A classifier needs a folder of photos for each class, or "
        "--labels with a table. If these folders are classes after all, pass --class-level with their depth."
    )
    for mask, photo in photo_of.items():
        if masks[mask.label] >= max(_CLASS_SHARE * sizes[mask.label], _MIN_SHARE * len(entries)):
            raise ValueError(
                f"{mask.file} looks like a mask of {photo.file}, as do the others in {mask.label!r}. {remedy}"
            )
    if any(label and label.lower() == "images" for label in sizes) and len(sizes.keys() - {None}) > 1:
        raise ValueError(f'A folder called "images" is no class, and what lies beside it may be its masks. {remedy}')
