"""Read a mask as a map of keys that lies on its photo, and write a map of classes in a user's own values."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from PIL import Image

from ..errors import UnreadableImageError
from ..images import Stored, as_shown, missing_pixels, opened, orientation_of, upright
from ..raw_images import RawImage
from ..tiffs import NODATA_TAG
from .polygons import draw_polygons
from .values import TRANSPARENT, UNPAINTED, MaskValue, colours_of_keys, keys_of_colours, keys_of_values

_LABELME_NAMES = "label_names.txt"  # beside its label.png, with one line for each value
_COMPARED_SIZE = (128, 128)
_CLEARLY_BETTER = 1.5


class Mask(NamedTuple):
    keys: np.ndarray  # (height, width), upright
    indices: dict[int, int]  # each key's place in the file's palette, if it has one
    names: dict[int, str]  # of each key, if the file has names of its own
    is_lossy: bool = False


def read_mask(file: str, photo: str) -> Mask:
    """A mask is turned as its photo is, unless it was painted on the upright photo. Missing pixels are transparent."""
    with opened(photo) as stored:
        photo_orientation, missing = orientation_of(stored), missing_pixels(stored)
        shown = as_shown(stored, 3) if photo_orientation != 1 else None
        width, height = (shown or stored).size
    mask, is_upright = _read(file, photo, (width, height))
    candidates = [mask.keys] if is_upright or not shown else [_turned(mask.keys, photo_orientation), mask.keys]
    fitting = [keys for keys in candidates if keys.shape == (height, width)]
    if not fitting:
        size, remedy = " x ".join(map(str, mask.keys.shape[::-1])), "Save the mask at the photo's size."
        raise UnreadableImageError(file, f"is {size}, but {photo} is {width} x {height}. {remedy}")
    if shown and len(fitting) == 2:  # a half turn, a mirror or a square leaves the size as it was
        turned, untouched = (_explained_variance(keys, shown) for keys in fitting)
        fitting = [fitting[untouched > _CLEARLY_BETTER * turned]]
    return mask._replace(keys=_without(fitting[0], missing))


def write_mask(classes: np.ndarray, values: Sequence[MaskValue], file: Path, geo_tags: Sequence[Any] = ()) -> None:
    """A file of the kind that the values came from, in which unpainted pixels are transparent.

    It is a PNG file, or with `geo_tags` a TIFF file, which declares those pixels as nodata.
    """
    numbers = [own.value for own in values if own.value is not None]
    colours = colours_of_keys([own.key for own in values]).astype(np.uint8)
    has_gaps, has_colours = classes.max() == UNPAINTED, any(own.colour for own in values)
    if len(set(numbers)) < len(values) and not geo_tags:
        image = Image.fromarray(classes)
        image.putpalette(colours.tobytes().ljust(3 * 256, b"\0"))
        image.info |= {"transparency": UNPAINTED} if has_gaps else {}
        image.convert("RGBA" if has_gaps else "RGB").save(file, "PNG")
        return
    numbers = numbers if len(set(numbers)) == len(values) else list(range(len(values)))
    spare = max(set(range(256)) - set(numbers))
    number_of_class = np.full(256, spare, np.uint8 if max(numbers) < 256 else np.uint16)
    number_of_class[: len(numbers)] = numbers
    palette = np.zeros((256, 3), np.uint8)
    palette[numbers if has_colours else []] = colours if has_colours else 0
    if geo_tags:
        tags = [*geo_tags, (NODATA_TAG, "s", 0, str(spare), True)]
        colormap = palette.T * np.uint16(257) if has_colours else None
        tifffile.imwrite(file, number_of_class[classes], colormap=colormap, compression="zlib", extratags=tags)
        return
    image = Image.fromarray(number_of_class[classes])
    if has_colours:
        image.putpalette(palette.tobytes())
    image.save(file, "PNG", transparency=spare if has_gaps else None)


def _read(file: str, photo: str, size: tuple[int, int]) -> tuple[Mask, bool]:
    """The mask, and whether it is known to be upright."""
    if file.lower().endswith(".json"):
        try:
            values, names = draw_polygons(file, photo, size)
        except (KeyError, TypeError, ValueError) as error:
            raise UnreadableImageError(file, f"its shapes for {photo} cannot be drawn ({error}).") from error
        return _named(values, names), values.shape == size[::-1]
    listing = Path(file).with_name(_LABELME_NAMES)
    with opened(file) as stored:
        orientation, format = orientation_of(stored), getattr(stored, "format", None)
        if Path(file).name == "label.png" and listing.is_file() and isinstance(stored, Image.Image):
            return _named(np.asarray(stored), listing.read_text("utf-8-sig").splitlines()), False
        keys, indices = _keys(stored)
    keys = keys if format == "TIFF" else _turned(keys, orientation)  # Pillow has turned a TIFF
    return Mask(keys, indices, {}, is_lossy=format in ("JPEG", "MPO")), orientation != 1


def _named(values: np.ndarray, names: list[str]) -> Mask:
    keys = keys_of_values(np.arange(len(names))).tolist()
    return Mask(keys_of_values(values), {}, dict(zip(keys, names, strict=True)))


def _keys(stored: Stored) -> tuple[np.ndarray, dict[int, int]]:
    """No colour profile is applied, since a mask's colours are names."""
    if isinstance(stored, RawImage):
        is_clear = None if stored.alpha is None else stored.alpha == 0
        return _without(_without(_keys_of_raw(stored), is_clear), stored.missing), {}
    pixels = np.asarray(stored.convert("RGBA"))
    keys, indices, is_clear = keys_of_colours(pixels[..., :3]), {}, pixels[..., 3] == 0
    if stored.mode == "P":
        values = np.asarray(stored)
        is_clear |= values == float(getattr(stored, "tag_v2", {}).get(NODATA_TAG, "nan"))
        used, first = np.unique(values, return_index=True)
        used, first = (own[~is_clear.flat[first]] for own in (used, first))
        indices = dict(zip(keys.flat[first].tolist(), used.tolist(), strict=True))
        if len(indices) < len(used):  # the palette does not tell the values apart
            keys, indices = keys_of_values(values), {}
    return _without(keys, is_clear), indices


def _keys_of_raw(stored: RawImage) -> np.ndarray:
    values = stored.values if stored.missing is None else np.where(stored.missing[..., None], 0, stored.values)
    if values.dtype.kind == "f" and (values % 1).any():
        raise ValueError("a mask holds whole numbers, but this one has fractions; round them")
    if values.shape[2] == 1:
        return keys_of_values(values[..., 0])
    return keys_of_colours((values >> 8 if values.max() > 255 else values)[..., :3].astype(np.uint8))


def _without(keys: np.ndarray, is_clear: np.ndarray | None) -> np.ndarray:
    return keys if is_clear is None else np.where(is_clear, np.int32(TRANSPARENT), keys)


def _turned(keys: np.ndarray, orientation: int) -> np.ndarray:
    return np.asarray(upright(Image.fromarray(keys), orientation))


def _explained_variance(keys: np.ndarray, photo: Image.Image) -> float:
    """How much of the photo's colour the mask's regions account for."""
    small_keys = np.asarray(Image.fromarray(keys).resize(_COMPARED_SIZE, Image.Resampling.NEAREST)).ravel()
    colours = np.asarray(photo.resize(_COMPARED_SIZE), float).reshape(-1, 3)
    _, regions, sizes = np.unique(small_keys, return_inverse=True, return_counts=True)
    sums = np.stack([np.bincount(regions, channel) for channel in (colours - colours.mean(axis=0)).T])
    return float((np.square(sums) / sizes).sum())
