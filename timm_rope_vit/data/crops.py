"""Random crops of unlabelled photos, some of which are held out. A crop depends only on the seed and its number."""

import itertools
import math
import random
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from ..system.threads import in_threads
from .errors import UnreadableImageError
from .finding import Images, expand_folders
from .images import as_shown, levels_among, opened, read_image
from .levels import Levels

MIN_PHOTOS = 16  # or fewer, with the pixels of as many crops
_HELD_OUT_SHARE = 0.125
_MAX_HELD_OUT = 64
_MAX_ZOOM = 2  # a crop is enlarged at most this much, unless its photo is smaller still
_SCAN_PIXELS = 2_000_000  # decoding a larger image costs more than a training step spends on its crop
_MAX_KEPT_PIXELS = 300_000_000  # 1.2 GB


class Region(NamedTuple):
    """A photo, or the part of it between two fractions of its longer side."""

    file: str
    start: float = 0.0
    end: float = 1.0
    levels: Levels | None = None
    is_kept: bool = False  # in memory, so that it is not decoded again for each crop


def photo_files(images: Images, scratch: Path) -> list[str]:
    """Images in memory go to `scratch`, so that none need be kept."""
    files = []
    for index, image in enumerate(expand_folders(images)):
        files.append(image if isinstance(image, str) else str(scratch / f"{index}.png"))
        if not isinstance(image, str):
            read_image(image, 4).save(files[-1], compress_level=1)
    return files


def hold_out(files: Sequence[str], crops: int, size: Sequence[int], seed: int) -> tuple[list[Region], list[Region]]:
    """The regions to draw that many crops from, and those to hold out. Every one of them has been read."""
    files = random.Random(seed).sample(files, min(len(files), crops + _MAX_HELD_OUT))
    pixels_of = _readable(files)
    pixels, levels = sum(pixels_of.values()), levels_among(pixels_of)
    kept = _scans_that_fit(pixels_of)
    regions = [Region(file, levels=levels, is_kept=file in kept) for file in files if file in pixels_of]
    if len(regions) >= MIN_PHOTOS:
        count = min(int(len(regions) * _HELD_OUT_SHARE), _MAX_HELD_OUT)
        return regions[count:], regions[:count]
    if pixels < (needed := MIN_PHOTOS * math.prod(size)):
        raise ValueError(
            f"Distilling needs at least {MIN_PHOTOS} photos, or fewer with {needed:,} pixels together, but there are "
            f"{len(regions)} with {pixels:,}. A few hundred photos like those that the model will see work best."
        )
    edge = 1 - _HELD_OUT_SHARE
    return [region._replace(end=edge) for region in regions], [region._replace(start=edge) for region in regions]


def _readable(files: Sequence[str]) -> dict[str, int]:
    """The number of pixels in each file that can be read. One warning counts the others."""
    pixels, failures = {}, []
    for file, job in in_threads(lambda file: math.prod(read_image(file).size), files, "Reading"):
        try:
            pixels[file] = job.result()
        except UnreadableImageError as error:
            failures.append(error)
    if failures:
        warnings.warn(f"Skipped {len(failures)} of the photos, such as {failures[0]}", stacklevel=2)
    return pixels


def _scans_that_fit(pixels_of: dict[str, int]) -> set[str]:
    """Large images, and all of a few, give many crops each."""
    are_few = len(pixels_of) < MIN_PHOTOS
    scans = [file for file, pixels in pixels_of.items() if are_few or pixels > _SCAN_PIXELS]
    totals = itertools.accumulate(pixels_of[file] for file in scans)
    return {file for file, total in zip(scans, totals, strict=True) if total <= _MAX_KEPT_PIXELS}


class Crops:
    """Crops at every scale, from an enlarged detail to, most often, a region's whole width."""

    def __init__(self, regions: Sequence[Region], channels: int, seed: int, least_share: float = 0.0) -> None:
        self.regions, self.channels, self.seed, self.least_share = regions, channels, seed, least_share
        self._kept = {region: self._read(region) for region in regions if region.is_kept}

    def cut(self, index: int, *sizes: Sequence[int]) -> list[Tensor]:
        """One crop, with the shape of the first size, at each of them: (channels, height, width) in 8 bits."""
        height, width = sizes[0]
        region, draw = self.regions[index % len(self.regions)], random.Random(f"{self.seed} {index}")
        image = self._kept[region] if region.is_kept else self._read(region)
        left, top, right, bottom = 0.0, 0.0, float(image.width), float(image.height)
        if image.width >= image.height:
            left, right = region.start * right, region.end * right
        else:
            top, bottom = region.start * bottom, region.end * bottom
        largest = min((right - left) / width, (bottom - top) / height)
        finest = math.sqrt(max(map(math.prod, sizes)) / (height * width)) / _MAX_ZOOM
        low, high = math.log(max(min(finest, largest), self.least_share * largest)), math.log(largest)
        scale = math.exp(draw.triangular(low, high, high))
        left, top = draw.uniform(left, right - scale * width), draw.uniform(top, bottom - scale * height)
        box = max(left, 0), max(top, 0), min(left + scale * width, right), min(top + scale * height, bottom)
        crops = [pil_to_tensor(image.resize((w, h), Image.Resampling.BICUBIC, box)) for h, w in sizes]
        return [crop.flip(-1) for crop in crops] if draw.random() < 0.5 else crops

    def _read(self, region: Region) -> Image.Image:
        with opened(region.file) as stored:
            return as_shown(stored, self.channels, region.levels)
