"""The labelled images of a prepared folder, or of any folder that `prepare` reads."""

from pathlib import Path
from typing import NamedTuple

from .entries import read_entry
from .finding import is_hidden, list_images
from .labels import class_name
from .masks.legend import Legend, read_names
from .masks.paints import parse_paint
from .masks.pairing import MASKS, PHOTOS, find_pairs
from .prepared import SPLITS, id_in_name, id_of, read_classes, read_paints, read_record
from .source.labelling import Labelled, read_source
from .source.reading import Reading

_HELD_OUT = ("test", "validation")  # a score comes from the first that has images


class Sample(NamedTuple):
    file: str
    label: str  # the name of its class, or the file of its mask
    group: str | None = None  # shared by copies, and by the images of one patient or scene


class NothingHeldOutError(ValueError):
    """A prepared folder has only training images."""


def prepared_split(folder: Path, split: str) -> list[Sample]:
    """The class is the folder in which an image lies now, since users move those that were labelled wrongly."""
    if not (folder / split).is_dir() or all(map(is_hidden, (folder / split).iterdir())):
        return []
    group_of = {member: members[0] for members in read_record(folder).get("related", []) for member in members}
    if read_paints(folder):
        return [
            Sample(str(file), str(folder / split / MASKS / f"{file.stem}.png"), group_of.get(id_in_name(file)))
            for file in list_images(folder / split / PHOTOS)
        ]
    samples = []
    for file in list_images(folder / split):
        label, *below = file.relative_to(folder / split).parts
        if not below:
            raise ValueError(f"{file} is in no class's folder. Move it into one, or out of {folder}.")
        samples.append(Sample(str(file), class_name(label), group_of.get(id_in_name(file))))
    return samples


def held_out_split(folder: Path) -> tuple[str, list[Sample]]:
    """The test split of a prepared folder if it has one, and otherwise its validation split."""
    for split in _HELD_OUT:
        if samples := prepared_split(folder, split):
            return split, samples
    raise NothingHeldOutError(
        f"{folder} has neither test nor validation images. Add images, and run `timm-rope-vit prepare` again."
    )


def samples_to_score(folder: Path, reading: Reading) -> tuple[str | None, list[Sample]]:
    """The split that a score should come from, or None for all of the folder, and its images."""
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no folder {folder}. Give one that holds a subfolder of images per class.")
    if prepared := _prepared_folder(folder):
        return held_out_split(folder) if prepared == folder else (None, prepared_split(prepared, folder.resolve().name))
    if reading.masks:
        images = [photo._replace(label=mask) for photo, mask in find_pairs(folder, reading, lambda *_: None)]
    else:
        images = [image for image in read_source(folder, reading, lambda *_: None).images if image.label]
    marked = {image.split for image in images}
    split = next((split for split in _HELD_OUT if split in marked), None)
    chosen = [image for image in images if split in (None, image.split)]
    return split, [Sample(str(image.file), str(image.label), min(image.groups, default=None)) for image in chosen]


def legend_of(folder: Path, reading: Reading) -> Legend | None:
    """What the folder or the flags say of its masks' paints, which may be nothing. None if it has no masks."""
    ignored = list(map(parse_paint, reading.ignored_paints))
    if prepared := _prepared_folder(folder):
        paints = read_paints(prepared)
        return Legend(read_classes(prepared), paints, ignored) if paints else None
    if not reading.masks:
        return None
    names = read_names(reading.tables)
    return Legend(list(names.values()), list(names), ignored)


def _prepared_folder(folder: Path) -> Path | None:
    """The one that this is, or is a split of."""
    if read_record(folder):
        return folder
    real = folder.resolve()
    return real.parent if real.name in SPLITS and read_record(real.parent) else None


def image_id(file: str) -> str:
    """A short hash of the pixels, which is the same for a photo and for its prepared copy."""
    return id_in_name(Path(file)) or id_of(read_entry(Labelled(Path(file), None, None, ()))[0])
