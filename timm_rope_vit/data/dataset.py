"""Labelled images as a task takes them: from a prepared folder, or from any source that `prepare` reads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..system.outputs import digest_of
from .finding import find_images
from .labels import as_line, class_name
from .levels import Levels
from .masks.mask_set import MaskSet, survey_masks
from .masks.values import MaskValue
from .prepared import CLASS_MAP, MANIFEST, PHOTOS, id_in_name, mask_of_copy, read_record
from .readers.manifest import manifest_lines, path_in
from .readers.options import Log, SourceOptions
from .readers.source import read_source
from .rows import SPLITS, Row


@dataclass(frozen=True)
class Dataset:
    rows: Sequence[Row]
    classes: list[str]  # in the order of a model's outputs
    masks: MaskSet | None = None
    channels: int = 3
    levels: Levels | None = None

    @property
    def task(self) -> str:
        return "segmentation" if self.masks else "classification"

    def only(self, split: str) -> "Dataset":
        return replace(self, rows=[row for row in self.rows if row.split == split])

    def held_out(self) -> tuple[str | None, "Dataset"]:
        """The test split if there is one, or else the validation split, or else None and everything."""
        split = next((split for split in ("test", "validation") if self.only(split).rows), None)
        return split, self.only(split) if split else self


def open_prepared(folder: Path, ignore: Sequence[str] = ()) -> Dataset:
    """An image's class and split are those of the folder in which it lies now, since users move them."""
    record = read_record(folder)
    if not record:
        raise ValueError(f"{folder} is not a folder that `timm-rope-vit prepare` wrote. Run that on your photos first.")
    values = [MaskValue(*value) for value in record.get("paints", [])]
    lines = (folder / CLASS_MAP).read_text(encoding="utf-8-sig").splitlines()
    classes = [as_line(line) if values else class_name(line) for line in lines if line.strip()]
    if values and len(values) != len(classes):
        raise ValueError(
            f"{folder / CLASS_MAP} has {len(classes)} names for {len(values)} classes. Give each one line."
        )
    known, rows = _originals(folder, record), []
    for split in (split for split in SPLITS if (folder / split).is_dir()):
        for file in find_images(folder / split / (PHOTOS if values else ""), lambda *_: None):
            label, *below = file.relative_to(folder / split).parts
            if not below:
                raise ValueError(f"{file} is in no class's folder. Move it into one, or out of {folder}.")
            row = known.get(id_in_name(file), Row(""))._replace(file=str(file), split=split)
            rows.append(
                row._replace(masks=(str(mask_of_copy(file)),)) if values else row._replace(label=class_name(label))
            )
    masks = MaskSet.of_values(classes, values, ignore) if values else None
    levels = Levels(record.get("black_level", 0), record["white_level"]) if record.get("white_level") else None
    return Dataset(rows, classes, masks, record.get("channels", 3), levels)


def open_to_score(
    place: Path, options: SourceOptions, log: Log, known: Sequence[MaskValue] = ()
) -> tuple[str | None, Dataset]:
    """The split that a score should come from, or None for all images, and those. `known` is for `survey_masks`."""
    real = place.resolve()
    is_split = real.name in SPLITS and bool(read_record(real.parent))
    if is_split or (place.is_dir() and read_record(place)):
        options.refuse([name for name in options.given() if name != "ignore"], f"{place} has been prepared.")
        dataset = open_prepared(real.parent if is_split else place, options.ignore)
        return (None, dataset.only(real.name)) if is_split else dataset.held_out()
    rows = [row for row in read_source(place, options, log) if row.is_labelled]
    split, dataset = Dataset(rows, sorted({row.label for row in rows if row.label})).held_out()
    if not rows:
        raise ValueError(f"The images in {place} have no labels. Give one subfolder per class, `labels` or `masks`.")
    if not rows[0].masks:
        return split, dataset
    masks, _ = survey_masks(dataset.rows, options, log, known)
    return split, replace(dataset, classes=masks.names, masks=masks)


def _originals(folder: Path, record: dict) -> dict[str | None, Row]:
    """Each image's group and original file, by its id. Before the manifest, the record listed the related ids."""
    if "manifest" not in record:
        return {own: Row("", groups=(related[0],)) for related in record.get("related", []) for own in related}
    manifest = folder / MANIFEST
    if not manifest.is_file() or digest_of(manifest) != record["manifest"]:
        raise ValueError(
            f"{manifest} has changed since it was written. To apply that, run `timm-rope-vit prepare` with it as the "
            "source, and with overwrite=True or a new folder."
        )
    return {
        id_in_name(folder / line["copy"]): Row(
            "", groups=tuple(filter(None, [line["group"]])), original=path_in(manifest, line["file"])
        )
        for line in manifest_lines(manifest, "utf-8", Log())
    }
