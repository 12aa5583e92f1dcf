"""Paint new images, and measure their classes and objects."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy import ndimage

from ...data.errors import UnreadableImageError
from ...data.images import MAX_PIXELS, ImageSource
from ...data.masks.files import write_mask
from ...data.masks.values import UNPAINTED, shown_colours
from ...data.tiffs import geo_tags
from ...inference.running import Runner
from ..destination import Destination
from ..interface import Prediction
from .card import names_of, values_of
from .segment import read_photo, segment

_OVERLAY_OPACITY = 0.5
_OBJECT_HEADINGS = ("image", "class", "area", "centre_x", "centre_y", "left", "top", "right", "bottom")


@dataclass(frozen=True, kw_only=True)
class Segmented(Prediction):
    classes: list[dict[str, Any]]  # each has a label, an index, its pixels and their share
    mask: np.ndarray | None = field(repr=False)  # (height, width) of indices, with 255 for no data; None once written
    top: int = field(repr=False)

    def as_json(self) -> dict[str, Any]:
        return {"image": self.image, "classes": self.classes}

    def __str__(self) -> str:
        largest = sorted(self.classes, key=lambda own: -own["share"])[: self.top]
        return "\n".join([str(self.image), *(f"  {own['share']:6.1%}  {own['label']}" for own in largest)])


def predict(
    runner: Runner,
    images: Iterable[ImageSource],
    destination: Destination,
    top: int,
    overlay: bool = False,
    areas: bool = False,
    objects: bool = False,
    native: bool = True,  # as a segmenter always is
) -> Iterator[Prediction]:
    if (overlay or areas or objects) and not destination.out:
        raise ValueError("`overlay`, `areas` and `objects` write files. Pass `out` with a folder for them.")
    names, values = names_of(runner.model), values_of(runner.model)
    destination.reserve_files(lambda image: [".tif" if _geo_tags(image) else ".png", "-overlay.jpg"][: 1 + overlay])
    areas_file = destination.reserve_table("areas.csv") if areas else None
    objects_file = destination.reserve_table("objects.csv") if objects else None
    results: list[tuple[str, list[dict[str, Any]], str | None]] = []
    found: list[tuple[object, ...]] = []
    for index, image in enumerate(images):
        name = image if isinstance(image, str) else None
        try:
            photo = read_photo(runner, image)
        except UnreadableImageError as error:
            results.append((name or str(index), [], error.reason))
            yield Prediction(name, error.reason)
            continue
        mask = segment(runner, photo)
        if destination.out:
            with destination.writing(index) as (file, *overlays):
                write_mask(mask, values, file, _geo_tags(image))
                for file in overlays:
                    _save_overlay(photo.image, mask, shown_colours(values), file)
        del photo  # the objects of a large image need the room
        found += [(name or index, *row) for row in _objects(mask, names)] if objects else []
        results.append((name or str(index), classes := _areas(mask, names), None))
        yield Segmented(name, classes=classes, mask=None if destination.out else mask, top=top)

    rows = ((image, own["label"], own["pixels"], own["share"]) for image, classes, _ in results for own in classes)
    destination.write_table(areas_file, ("image", "class", "pixels", "share"), rows)
    destination.write_table(objects_file, _OBJECT_HEADINGS, found)
    shares = ([image, error, *(own["share"] for own in classes)] for image, classes, error in results)
    destination.write_table(destination.csv, ("image", "error", *(f"share of {name}" for name in names)), shares)


def _geo_tags(image: ImageSource) -> list[tuple[Any, ...]]:
    return geo_tags(image) if isinstance(image, str) else []


def _areas(mask: np.ndarray, names: list[str]) -> list[dict[str, Any]]:
    counts = torch.from_numpy(mask).flatten().bincount(minlength=len(names))[: len(names)].tolist()
    return [
        {"label": name, "index": index, "pixels": count, "share": count / max(sum(counts), 1)}
        for index, (name, count) in enumerate(zip(names, counts, strict=True))
    ]


def _objects(mask: np.ndarray, names: list[str]) -> Iterator[tuple[object, ...]]:
    """Regions that touch, if only by a corner, are one. A box ends after its last pixel."""
    for index, name in enumerate(names):
        numbers, _ = ndimage.label(mask == index, np.ones((3, 3)))
        for number, (rows, columns) in enumerate(ndimage.find_objects(numbers), 1):
            inside = numbers[rows, columns] == number
            x = np.average(range(columns.start, columns.stop), weights=inside.sum(axis=0))
            y = np.average(range(rows.start, rows.stop), weights=inside.sum(axis=1))
            yield name, inside.sum(), round(x, 2), round(y, 2), columns.start, rows.start, columns.stop, rows.stop
        del numbers


def _save_overlay(photo: Image.Image, mask: np.ndarray, colours: np.ndarray, file: Path) -> None:
    step = math.ceil(math.sqrt(mask.size / MAX_PIXELS))  # viewers refuse a larger picture
    palette = np.pad(colours, ((0, UNPAINTED + 1 - len(colours)), (0, 0)))
    painted = Image.fromarray(palette[mask[::step, ::step]])
    Image.blend(photo.reduce(step).convert("RGB"), painted, _OVERLAY_OPACITY).save(file, quality=90)
