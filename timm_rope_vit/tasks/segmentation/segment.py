"""A class for each pixel of an image of any size, in bounded memory.

Places are counted in the model's cells, which are whole patches at each of its scales.
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ...data.errors import UnreadableImageError
from ...data.images import MAX_PIXELS, ImageSource, as_shown, missing_pixels, opened
from ...data.masks.values import UNPAINTED
from ...inference.running import Runner
from ...inference.transforms import check_time_is_bearable, normalising
from ...models.pixel_head import REACH, DilatedHead
from ...models.segmenter import Segmenter, rescaled

MAX_SEGMENTED_PIXELS = 500_000_000
BLOCK_PIXELS = 14_000_000  # that the backbone sees at once, which take 2 GB in a ViT-S
_BAND_VALUES = 2**26  # pixels, logits or features that are held at once


class Photo(NamedTuple):
    image: Image.Image
    missing: np.ndarray | None


class _Span(NamedTuple):
    """A part of one axis, and the same with its margins."""

    own: slice
    seen: slice

    def own_within_seen(self, size: int) -> slice:
        return slice((self.own.start - self.seen.start) * size, (self.own.stop - self.seen.start) * size)


def read_photo(runner: Runner, image: ImageSource) -> Photo:
    model = cast(Segmenter, runner.model)
    with opened(image, MAX_SEGMENTED_PIXELS) as stored:
        try:
            check_time_is_bearable(model, math.prod(stored.size) * max(model.scales) ** 2)
        except ValueError as error:
            raise UnreadableImageError(image, str(error)) from error
        return Photo(as_shown(stored, model.in_chans, runner.levels), missing_pixels(stored))


@torch.no_grad()
def segment(runner: Runner, photo: Photo) -> np.ndarray:
    """(height, width): the argmax of the model's logits, and `UNPAINTED` where the photo has no data.

    Above `BLOCK_PIXELS`, the backbone sees blocks that overlap by a window, and whose windows lie as in one pass.
    """
    model, (width, height) = cast(Segmenter, runner.model), photo.image.size
    if model.num_classes > UNPAINTED:
        raise ValueError(f"A mask holds {UNPAINTED} classes, but the model has {model.num_classes}. Call it in Python.")
    tall, wide = model.cell()
    classes = np.empty((height, width), np.uint8)
    for rows, columns in product(*_block_spans(model, height, width)):
        box = columns.seen.start * wide, rows.seen.start * tall, columns.seen.stop * wide, rows.seen.stop * tall
        block = classes_of(model, *features_of(runner, photo.image, box))
        target = classes[_times(rows.own, tall), _times(columns.own, wide)]
        own = block[rows.own_within_seen(tall), columns.own_within_seen(wide)]
        target[:] = own[: target.shape[0], : target.shape[1]]
    if photo.missing is not None:
        classes[photo.missing] = UNPAINTED
    return classes


def features_of(runner: Runner, image: Image.Image, box: tuple[int, int, int, int]) -> tuple[list[Tensor], Tensor]:
    """What the head reads of a box: the map of each scale, and the pixels. These are shrunk a band at a time."""
    model, (left, top, right, bottom) = cast(Segmenter, runner.model), box
    right, bottom, tall = min(right, image.width), min(bottom, image.height), model.cell()[0]
    step, bands = tall * max(_BAND_VALUES // (4 * tall * (right - left)), 1), []
    for start in range(top, bottom, step):
        band = normalising(model, image.crop((left, start, right, min(start + step, bottom))))
        bands.append(rescaled(model.whole_cells(band[None].to(runner.hardware.device)), model.pixel_scale))
    pixels = torch.cat(bands, dim=2)
    with runner.hardware.autocast():
        return model.feature_maps(pixels), pixels


def classes_of(model: Segmenter, maps: list[Tensor], pixels: Tensor) -> np.ndarray:
    """At the photo's scale. The head is local, so a band of rows with a margin gives what the whole image would."""
    tall, zoom = model.cell()[0], round(1 / model.pixel_scale)
    count, width = pixels.shape[2] * zoom // tall, pixels.shape[3] * zoom
    margin = math.ceil(REACH * zoom / tall) + 1  # the last row of patches is interpolated with its neighbour
    values_per_row = tall * width * (model.num_classes + 4 * model.head_hidden_size // zoom**2)
    bands = []
    for rows in _spans(count, max(_BAND_VALUES // values_per_row, margin), margin):
        *own_maps, own_pixels = (x[:, :, _times(rows.seen, x.shape[2] // count)].float() for x in (*maps, pixels))
        logits = F.interpolate(model.decode(own_maps, own_pixels), (own_pixels.shape[2] * zoom, width), mode="bilinear")
        bands.append(logits[0, :, rows.own_within_seen(tall)].max(dim=0).indices.byte())
    return torch.cat(bands).cpu().numpy()


def _block_spans(model: Segmenter, height: int, width: int) -> list[list[_Span]]:
    """Along the rows, and along the columns."""
    cell, finest = model.cell(), max(model.scales)
    counts = [math.ceil(side / own) for side, own in zip((height, width), cell, strict=True)]
    # A saved model of one scale has always taken its largest images in one pass, and keeps those outputs.
    one_pass = MAX_PIXELS if isinstance(model.pixel_head, DilatedHead) else BLOCK_PIXELS
    if height * width * finest**2 <= one_pass or model.window_size is None:
        return [list(_spans(count, count, 0)) for count in counts]
    spans = []
    for count, own, window, patch in zip(counts, cell, model.window_size, model.patch_embed.patch_size, strict=True):
        margin = math.ceil(window * patch / min(model.scales) / own)
        windows = int(math.sqrt(BLOCK_PIXELS) / finest / own / margin)
        spans.append(list(_spans(count, max(windows - 2, 1) * margin, margin)))
    return spans


def _spans(count: int, step: int, margin: int) -> Iterator[_Span]:
    for start in range(0, count, step):
        stop = min(start + step, count)
        yield _Span(slice(start, stop), slice(max(start - margin, 0), min(stop + margin, count)))


def _times(cells: slice, size: int) -> slice:
    return slice(cells.start * size, cells.stop * size)
