"""What `prepare` keeps of each image once it has decoded it, and the id by which an image is known."""

import hashlib
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from .duplicates import Fingerprint, perceptual_hash, thumbnail_of
from .images import Stored, as_shown, opened
from .levels import Levels, Spread, top_of_depth
from .raw_images import RawImage
from .rows import Row

_TIMM_SUFFIXES = {"JPEG": ".jpg", "MPO": ".jpg", "PNG": ".png"}  # train.py sees no other files
ID_LENGTH = 12


class Entry(NamedTuple):
    row: Row
    classes: tuple[str, ...]  # its label, or those in its mask; none if it is to be left out
    digest: bytes  # of the pixels, so that it finds one picture in two formats
    fingerprint: Fingerprint
    size: tuple[int, int]
    suffix: str | None  # the one under which train.py reads the file as it is; None if it must be converted
    channels: int
    spread: Spread | None
    is_flat: bool  # made of a few even areas, as a mask is

    @property
    def id(self) -> str:
        return self.digest.hex()[:ID_LENGTH]

    @property
    def stem(self) -> str:
        """That of its file, as far as the data set keeps it."""
        return Path(self.row.file).stem.encode(errors="replace").decode()[:50]


def read_entry(row: Row) -> tuple[Entry, bytes]:
    """The image's entry, and its thumbnail."""
    with opened(row.file) as stored:
        shown = as_shown(stored, 3)
        pixels = shown.tobytes()
        suffix, digest = _suffix_if_ready(stored, shown.size, pixels), pixel_digest(stored, shown)
    raw = stored if isinstance(stored, RawImage) else None
    is_grey = shown.convert("L").convert("RGB").tobytes() == pixels
    channels = 4 if raw and raw.has_fourth_band else 1 if is_grey else 3
    thumbnail = thumbnail_of(shown)
    encoding = shown.size, getattr(stored, "format", None), getattr(stored, "quantization", None)
    fingerprint = Fingerprint(perceptual_hash(thumbnail), zlib.crc32(repr(encoding).encode()))
    classes, spread = (row.label,) if row.label else (), raw.spread if raw else None
    entry = Entry(row, classes, digest, fingerprint, shown.size, suffix, channels, spread, _is_flat(shown))
    return entry, thumbnail.tobytes()


def pixel_digest(stored: Stored, shown: Image.Image) -> bytes:
    """Saved models list their training images by this, so it must never change. `shown` is the image in RGB."""
    deep = b""
    if isinstance(stored, RawImage) and stored.values.dtype.kind in "ui" and stored.values.itemsize > 1:
        rank = stored.values.size - 1 - stored.values.size // 10_000
        shown = as_shown(stored, 3, Levels(0, top_of_depth(np.partition(stored.values, rank, axis=None)[rank])))
        deep = stored.values.tobytes()  # eight bits of RGB do not tell two of these apart
    elif isinstance(stored, RawImage) and stored.has_fourth_band:
        deep = stored.values.tobytes()
    return hashlib.sha256(repr(shown.size).encode() + shown.tobytes() + deep).digest()


def _suffix_if_ready(stored: Stored, size: tuple[int, int], pixels: bytes) -> str | None:
    """A suffix that train.py takes, if its plain `convert` shows these pixels."""
    if isinstance(stored, RawImage) or stored.format not in _TIMM_SUFFIXES or stored.size != size:
        return None
    if stored.mode == "P" and stored.has_transparency_data:  # train.py would warn at each read
        return None
    return _TIMM_SUFFIXES[stored.format] if stored.convert("RGB").tobytes() == pixels else None


def _is_flat(image: Image.Image) -> bool:
    levels = np.asarray(image.resize((64, 64), Image.Resampling.NEAREST).convert("L"))
    even_share = np.mean(levels[:, 1:] == levels[:, :-1])
    commonest_share = np.sort(np.bincount(levels.ravel()))[-32:].sum() / levels.size
    return bool(even_share > 0.7 and commonest_share > 0.9)
