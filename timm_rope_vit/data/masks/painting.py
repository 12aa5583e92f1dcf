"""What `prepare` learns from a set of masks, and how it writes each of them clean."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..entries import Entry
from ..finding import Skip
from ..images import UnreadableImageError
from ..source.reading import Reading, listed
from ..splitting import Unit
from ..threads import in_threads
from .files import read_mask, write_mask
from .legend import Legend, find_legend, read_names
from .paints import UNPAINTED, Census, classes_of, parse_paint
from .pairing import Pair


@dataclass(frozen=True)
class Painting:
    legend: Legend
    masks: dict[str, str]  # each photo's file -> its mask's
    pixels: dict[str, np.ndarray]  # each photo that has any painted -> those of each class
    all_pixels: int
    conclusions: list[str]

    @property
    def shares(self) -> list[float]:
        """Each class's, of all pixels."""
        return list(np.sum(list(self.pixels.values()), axis=0) / self.all_pixels)

    def write_clean_mask(self, photo: str, file: Path) -> None:
        """Upright, with no strays, and transparent wherever it is to be ignored."""
        _, paints, ignored = self.legend
        write_mask(classes_of(read_mask(self.masks[photo], photo).keys, paints, ignored), paints, file)


def read_painting(pairs: Sequence[Pair], entries: Sequence[Entry], reading: Reading, skip: Skip) -> Painting:
    """`entries` are the photos that could be read. A mask that cannot be used is an error, since each is dear."""
    if not entries:
        raise ValueError(f"None of the photos can be read, such as {pairs[0].photo.file}. Check them in a viewer.")
    ignore = list(map(parse_paint, reading.ignored_paints))
    names = read_names(reading.tables)
    masks, sizes = {str(photo.file): mask for photo, mask in pairs}, {entry.file: entry.size for entry in entries}

    def survey(photo: str) -> tuple[Census, dict[int, int]]:
        keys, indices = read_mask(masks[photo], photo)
        return Census.of(keys), indices

    total, keys_in, palettes, failures = Census(Counter(), Counter(), set()), {}, [], []
    for photo, job in in_threads(survey, list(sizes), "Reading masks"):
        try:
            census, indices = job.result()
        except UnreadableImageError as error:
            failures.append(str(error))
            continue
        total.add(census)
        keys_in[photo] = np.array(list(census.pixels.items()), np.int64).reshape(-1, 2)
        palettes.append(indices)
    if failures:
        raise ValueError(f"{len(failures)} of the masks cannot be used. {' '.join(failures[:5])}")

    legend, pixels = find_legend(total, palettes, names, ignore), {}
    for photo, table in keys_in.items():
        keys, counts = table.T
        of_classes = np.bincount(classes_of(keys, legend.paints, legend.ignored), counts, UNPAINTED + 1)
        if of_classes[:UNPAINTED].any():
            pixels[photo] = of_classes[: len(legend.paints)]
        else:
            skip(Path(photo), "nothing is painted in its mask.")
    if len(legend.ignored) < len(ignore):
        warnings.warn(f"The masks lack some of what --ignore names. They have {_paints(legend)}.", stacklevel=2)
    all_pixels = sum(width * height for width, height in sizes.values())
    return Painting(legend, masks, pixels, all_pixels, _strays_in_words(total, legend))


def with_every_class_in_training(units: list[tuple[str, Unit]], painting: Painting) -> list[tuple[str, Unit]]:
    """Take a unit back from validation if only it shows some class, unless the user put it there."""

    def classes_in(unit: Unit) -> set[int]:
        return {int(index) for entry in unit for index in painting.pixels[entry.file].nonzero()[0]}

    trained = {index for split, unit in units if split == "train" for index in classes_in(unit)}
    placed = []
    for split, unit in units:
        if split == "validation" and unit[0].split != "validation" and not classes_in(unit) <= trained:
            split = "train"
            trained |= classes_in(unit)
        placed.append((split, unit))
    if len(trained) < 2:
        raise ValueError(f"A segmenter needs two classes, but the training masks have {len(trained)}. Paint more.")
    if lacking := [name for index, name in enumerate(painting.legend.names) if index not in trained]:
        warnings.warn(
            f"No training mask has these classes, so they will not be found: {listed(lacking)}.", stacklevel=2
        )
    return placed


def _paints(legend: Legend) -> str:
    return ", ".join(map(str, legend.paints))


def _strays_in_words(census: Census, legend: Legend) -> list[str]:
    meant = {paint.key for paint in (*legend.paints, *legend.ignored)}
    strays = [count for key, count in census.pixels.items() if key not in meant]
    if not strays:
        return []
    return [
        f"Masks: {sum(strays):,} pixels have {len(strays):,} stray colours. Each counts as the class that it is near, "
        "or as unpainted. If one is a class, name it in a table, and pass that as --labels."
    ]
