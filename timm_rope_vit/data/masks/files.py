"""Read a mask as a map of keys that lies on its photo, and write a map of classes in a user's own paints."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from ..images import TO_UPRIGHT, Stored, UnreadableImageError, opened, read_image, stored_size
from ..samples import Samples
from .paints import TRANSPARENT, UNPAINTED, Paint, keys_of_colours, keys_of_values

_COMPARED_SIZE = (128, 128)
_CLEARLY_BETTER = 1.5


class Mask(NamedTuple):
    keys: np.ndarray  # (height, width), upright
    indices: dict[int, int]  # each key's place in the file's palette, if it has one


def read_mask(file: str, photo: str) -> Mask:
    """A mask is turned as its photo is, unless it was painted on the upright photo."""
    with opened(photo) as stored:
        photo_orientation = _orientation(stored)
    shown = read_image(photo) if photo_orientation != 1 else None
    size = shown.size if shown else stored_size(stored)
    with opened(file) as stored:
        orientation = _orientation(stored)
        keys, indices = _keys(stored)
        is_turned_by_pillow = getattr(stored, "format", None) == "TIFF"
    if orientation != 1:
        candidates = [keys if is_turned_by_pillow else _turned(keys, orientation)]
    else:
        candidates = [_turned(keys, photo_orientation), keys] if shown else [keys]
    fitting = [candidate for candidate in candidates if candidate.shape == size[::-1]]
    if not fitting:
        (height, width), remedy = candidates[-1].shape, "Save the mask at the photo's size."
        raise UnreadableImageError(file, f"is {width} x {height}, but {photo} is {size[0]} x {size[1]}. {remedy}")
    if shown and len(fitting) == 2:  # a half turn, a mirror or a square leaves the size as it was
        turned, untouched = (_explained_variance(candidate, shown) for candidate in fitting)
        return Mask(fitting[untouched > _CLEARLY_BETTER * turned], indices)
    return Mask(fitting[0], indices)


def write_mask(classes: np.ndarray, paints: Sequence[Paint], file: Path) -> None:
    """A PNG file of the kind that the paints came from, in which unpainted pixels are transparent."""
    values = [paint.value for paint in paints if paint.value is not None]
    colours = np.array([list((paint.key & 0xFFFFFF).to_bytes(3, "big")) for paint in paints], np.uint8)
    has_gaps, has_colours = (classes == UNPAINTED).any(), any(paint.colour for paint in paints)
    if len(set(values)) < len(paints):
        image = Image.fromarray(colours.take(classes, axis=0, mode="clip"))
        if has_gaps:
            image.putalpha(Image.fromarray(classes != UNPAINTED))
        image.save(file, "PNG")
        return
    spare = max(set(range(256)) - set(values))
    value_of_class = np.full(256, spare, np.uint8 if max(values) < 256 else np.uint16)
    value_of_class[: len(values)] = values
    image = Image.fromarray(value_of_class[classes])
    if has_colours:
        palette = np.zeros((256, 3), np.uint8)
        palette[values] = colours
        image.putpalette(palette.tobytes())
    image.save(file, "PNG", transparency=spare if has_gaps else None)


def _keys(stored: Stored) -> tuple[np.ndarray, dict[int, int]]:
    """No colour profile is applied, since a mask's colours are names."""
    if isinstance(stored, Samples):
        return _without_clear(_keys_of_samples(stored), stored.alpha), {}
    pixels = np.asarray(stored.convert("RGBA"))
    keys, indices = keys_of_colours(pixels[..., :3]), {}
    if stored.mode == "P":
        values = np.asarray(stored)
        used, first = np.unique(values, return_index=True)
        used, first = (own[pixels[..., 3].flat[first] > 0] for own in (used, first))
        indices = dict(zip(keys.flat[first].tolist(), used.tolist(), strict=True))
        if len(indices) == 1 < len(used):  # a palette that nobody filled in
            keys, indices = keys_of_values(values), {}
    return _without_clear(keys, pixels[..., 3]), indices


def _keys_of_samples(stored: Samples) -> np.ndarray:
    if stored.values.shape[2] > 1:
        return keys_of_colours(np.asarray(stored.to_image(None, keep_fourth_band=False))[..., :3])
    values = stored.values[..., 0]
    if values.dtype.kind == "f":
        values = np.nan_to_num(values, nan=TRANSPARENT)
        if (values % 1).any():
            raise ValueError("a mask holds whole numbers, but this one has fractions; round them")
    return keys_of_values(values)


def _without_clear(keys: np.ndarray, alpha: np.ndarray | None) -> np.ndarray:
    return keys if alpha is None else np.where(alpha == 0, np.int32(TRANSPARENT), keys)


def _orientation(stored: Stored) -> int:
    tag = stored.orientation if isinstance(stored, Samples) else stored.getexif().get(ExifTags.Base.Orientation)
    return tag if tag in TO_UPRIGHT else 1


def _turned(keys: np.ndarray, orientation: int) -> np.ndarray:
    return np.asarray(Image.fromarray(keys).transpose(TO_UPRIGHT[orientation]))


def _explained_variance(keys: np.ndarray, photo: Image.Image) -> float:
    """How much of the photo's colour the mask's regions account for."""
    small_keys = np.asarray(Image.fromarray(keys).resize(_COMPARED_SIZE, Image.Resampling.NEAREST)).ravel()
    colours = np.asarray(photo.resize(_COMPARED_SIZE), float).reshape(-1, 3)
    _, regions, sizes = np.unique(small_keys, return_inverse=True, return_counts=True)
    sums = np.stack([np.bincount(regions, channel) for channel in (colours - colours.mean(axis=0)).T])
    return float((np.square(sums) / sizes).sum())
