"""Random crops of unlabelled photos, some of which are held out. A crop depends only on the seed and its number."""

import math
import os
import random
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from .finding import expand_folders
from .images import UnreadableImageError, as_shown, read_image

MIN_PHOTOS = 16  # or fewer, with the pixels of as many crops
_HELD_OUT_SHARE = 0.125
_MAX_HELD_OUT = 64
_MAX_ZOOM = 2  # a crop is enlarged at most this much, unless its photo is smaller still

Photos = str | os.PathLike[str] | Image.Image | Iterable[Any]


class Region(NamedTuple):
    """A photo, or the part of it between two fractions of its longer side."""

    file: str
    start: float = 0.0
    end: float = 1.0


def photo_files(images: Photos, scratch: Path) -> list[str]:
    """The files in a folder or an iterable. Images in memory go to `scratch`, so that none need be kept."""
    files = []
    for index, image in enumerate([images] if isinstance(images, str | os.PathLike | Image.Image) else images):
        if isinstance(image, Image.Image):
            files.append(str(scratch / f"{index}.png"))
            as_shown(image, 4 if image.has_transparency_data else 3).save(files[-1], compress_level=1, exif=b"")
        elif isinstance(image, str | os.PathLike):
            files += expand_folders([os.fspath(image)])
        else:
            raise ValueError(f"images must be a folder, files or Pillow images, but one is a {type(image).__name__}.")
    return files


def hold_out(files: Sequence[str], crops: int, size: Sequence[int], seed: int) -> tuple[list[Region], list[Region]]:
    """The regions to draw that many crops from, and those to hold out. Every one of them has been read."""
    files = random.Random(seed).sample(files, min(len(files), crops + _MAX_HELD_OUT))
    try:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as threads:
            pixels = sum(threads.map(lambda file: math.prod(read_image(file, 3).size), files))
    except UnreadableImageError as error:
        raise ValueError(f"{error} Remove or replace it, and start again.") from error
    if len(files) >= MIN_PHOTOS:
        count = min(int(len(files) * _HELD_OUT_SHARE), _MAX_HELD_OUT)
        return [Region(file) for file in files[count:]], [Region(file) for file in files[:count]]
    if pixels < (needed := MIN_PHOTOS * math.prod(size)):
        raise ValueError(
            f"Distilling needs at least {MIN_PHOTOS} photos, or fewer with {needed:,} pixels together, but there are "
            f"{len(files)} with {pixels:,}. A few hundred photos like those that the model will see work best."
        )
    edge = 1 - _HELD_OUT_SHARE
    return [Region(file, end=edge) for file in files], [Region(file, start=edge) for file in files]


class Crops(Dataset[Tensor]):
    """Crops of (channels, height, width) at every scale, from an enlarged detail to a region's whole width."""

    def __init__(
        self, regions: Sequence[Region], shape: Sequence[int], transform: Callable[[Image.Image], Tensor], seed: int
    ) -> None:
        self.regions, self.shape, self.transform, self.seed = regions, shape, transform, seed

    def __getitem__(self, index: int) -> Tensor:
        channels, height, width = self.shape
        region, draw = self.regions[index % len(self.regions)], random.Random(f"{self.seed} {index}")
        image = _last_read(region.file, channels, Path(region.file).stat().st_mtime_ns)
        left, top, right, bottom = 0.0, 0.0, float(image.width), float(image.height)
        if image.width >= image.height:
            left, right = region.start * right, region.end * right
        else:
            top, bottom = region.start * bottom, region.end * bottom
        largest = min((right - left) / width, (bottom - top) / height)
        scale = math.exp(draw.uniform(math.log(min(1 / _MAX_ZOOM, largest)), math.log(largest)))
        left, top = draw.uniform(left, right - scale * width), draw.uniform(top, bottom - scale * height)
        box = max(left, 0), max(top, 0), min(left + scale * width, right), min(top + scale * height, bottom)
        crop = image.resize((width, height), Image.Resampling.BICUBIC, box)
        return self.transform(crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if draw.random() < 0.5 else crop)


@lru_cache(maxsize=1)
def _last_read(file: str, channels: int, modified: int) -> Image.Image:
    """A single scan is decoded once, not for each crop."""
    return read_image(file, channels)
