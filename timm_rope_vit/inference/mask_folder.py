"""The folder into which `predict` writes a segmenter's masks."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..data.masks.files import write_mask
from ..data.masks.paints import shown_colours
from ..hub.tasks import paints_of
from ..models.timm_api import TimmModel
from ..system.spreadsheets import as_cell
from ..system.staging import Inputs, new_file, staged
from .running import read_for
from .segment import overlay


class MaskFolder:
    """Every destination is checked before anything is written. Subfolders of the photos are repeated in it."""

    def __init__(
        self,
        out: Path,
        photos: Sequence[str],
        given: Sequence[str],
        inputs: Inputs,
        *,
        overlays: bool,
        areas: bool,
        overwrite: bool,
    ) -> None:
        """`given` are the files and folders in which the photos were found."""
        if out.exists() and not out.is_dir():
            raise FileExistsError(f"{out} is a file. Give --out a folder, which gets one mask for each image.")
        folders = [Path(name) for name in given if Path(name).is_dir()]
        endings = (".png", "-overlay.jpg") if overlays else (".png",)
        self.files: dict[str, list[Path]] = {}
        owners: dict[str, str] = {}
        for photo in photos:
            place = out / _below(folders, Path(photo))
            self.files[photo] = [place.with_name(place.stem + ending) for ending in endings]
            for file in self.files[photo]:
                new_file(file, file.suffix, overwrite, inputs)
                if (owner := owners.setdefault(str(file).casefold(), photo)) != photo:
                    raise ValueError(f"{owner} and {photo} would both become {file}. Rename one of them.")
        self.table = new_file(out / "areas.csv", ".csv", overwrite, inputs) if areas else None

    def write(self, model: TimmModel, photo: str, classes: np.ndarray) -> None:
        paints, (mask, *overlays) = paints_of(model), self.files[photo]
        with staged(mask, *overlays) as draft:
            write_mask(classes, paints, draft)
            for file in overlays:
                picture = overlay(read_for(model, photo), classes, shown_colours(paints))
                picture.save(draft.with_name(file.name), quality=90)

    def write_areas(self, entries: Iterable[dict[str, Any]]) -> None:
        """One row for each image and class, if they were asked for."""
        if self.table is None:
            return
        with (
            staged(self.table) as draft,
            draft.open("w", newline="", encoding="utf-8-sig", errors="backslashreplace") as stream,
        ):
            writer = csv.writer(stream)
            writer.writerow(("image", "class", "pixels", "share"))
            for entry in entries:
                for own in entry.get("classes", ()):
                    writer.writerow((as_cell(entry["image"]), as_cell(own["label"]), own["pixels"], own["share"]))


def _below(folders: Iterable[Path], photo: Path) -> Path:
    paths = (photo.relative_to(folder) for folder in folders if photo.is_relative_to(folder))
    return next((path for path in paths if ".." not in path.parts), Path(photo.name))
