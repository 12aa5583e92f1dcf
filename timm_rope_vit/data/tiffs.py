"""What a TIFF file holds besides one plain picture: deep values, channels as pages, missing pixels and a place."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
import tifffile
from PIL import ExifTags
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from .errors import CAMERA_RAW, RefusedImageError
from .raw_images import RawImage

NODATA_TAG = 42113  # GDAL's, as text
_GEO_TAGS = (33550, 33922, 34264, 34735, 34736, 34737)
_GREY_OR_RGB = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)


def read_tiff(stream: IO[bytes], file: object, check_size: Callable[[int, int], None]) -> RawImage | None:
    """None if Pillow reads the file as it is."""
    tiff = tifffile.TiffFile(stream)
    page = tiff.pages.first
    if page.is_dng or (page.is_reduced and page.subifds):
        raise RefusedImageError(file, CAMERA_RAW)
    series = tiff.series[0]
    sizes = dict(zip(series.axes, series.shape, strict=True))
    bands = sizes.get("C", 1) * sizes.get("S", 1)
    alike = sum(other.shape == series.shape for other in tiff.series)
    if (slices := alike * series.size // (bands * page.imagewidth * page.imagelength)) > 1:
        raise RefusedImageError(file, f"a stack of {slices:,} slices. Save each as a file, with a group for its stack.")
    check_size(page.imagewidth, page.imagelength)
    nodata = page.tags.valueof(NODATA_TAG)
    is_plain = page.bitspersample <= 8 and not page.extrasamples and bands == page.samplesperpixel and nodata is None
    if is_plain or page.bitspersample < 8 or (page.photometric not in _GREY_OR_RGB and bands == page.samplesperpixel):
        return None

    last = page.extrasamples[-1] if page.extrasamples else None
    has_alpha = bands in (2, 4) and last in (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
    if bands not in (1, 3, 4) and not has_alpha:
        raise RefusedImageError(file, f"it has {bands} bands. Save one, three or four of them.")
    values = np.moveaxis(series.asarray(), (series.axes.index("Y"), series.axes.index("X")), (0, 1))
    values = values.reshape(*values.shape[:2], bands)
    if bands == 4 and has_alpha:  # most programs declare any fourth band as alpha, infrared too
        has_alpha = _looks_like_alpha(values[..., 3])
    return RawImage(
        values[..., :-1] if has_alpha else values,
        values[..., -1] if has_alpha else None,
        is_premultiplied=last == EXTRASAMPLE.ASSOCALPHA,
        is_min_white=page.photometric == PHOTOMETRIC.MINISWHITE,
        orientation=page.tags.valueof(ExifTags.Base.Orientation, 1),
        profile=page.tags.valueof(ExifTags.Base.InterColorProfile),
        nodata=None if nodata is None or math.isnan(float(nodata)) else float(nodata),
    )


def geo_tags(file: str) -> list[tuple[Any, ...]]:
    """Where a GeoTIFF lies on the earth, as tifffile's `extratags`. Any other file has none."""
    if Path(file).suffix.lower() not in (".tif", ".tiff"):
        return []
    try:
        with tifffile.TiffFile(file) as tiff:
            tags = filter(None, map(tiff.pages.first.tags.get, _GEO_TAGS))
            return [(tag.code, tag.dtype, tag.count, tag.value, True) for tag in tags]
    except (OSError, ValueError):  # whoever reads its pixels reports that
        return []


def _looks_like_alpha(band: np.ndarray) -> bool:
    """Transparency leaves most pixels either clear or as opaque as any, whereas a measurement varies."""
    return bool(np.mean((band == 0) | (band == band.max())) > 0.5)
