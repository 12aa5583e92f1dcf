"""What `prepare` keeps of each image once it has decoded it."""

import hashlib
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from .copies import Fingerprint, perceptual_hash, thumbnail_of
from .images import Stored, as_shown, opened
from .samples import Samples
from .source.labelling import Labelled

_TIMM_SUFFIXES = {"JPEG": ".jpg", "MPO": ".jpg", "PNG": ".png"}  # train.py sees no other files


class Entry(NamedTuple):
    file: str  # a million of these take less than half the memory of as many `Path`s
    split: str | None  # as the user marked it
    label: str | None
    groups: tuple[str, ...]
    digest: bytes  # of the pixels, so that it finds one picture in two formats
    fingerprint: Fingerprint
    size: tuple[int, int]
    suffix: str | None  # the one under which train.py reads the file as it is; None if it must be converted
    channels: int
    white_level: int | None
    is_flat: bool  # made of a few even areas, as a mask is


def read_entry(image: Labelled) -> tuple[Entry, bytes]:
    """The image's entry, and its thumbnail."""
    with opened(image.file) as stored:
        shown = as_shown(stored, 3)
        pixels = shown.tobytes()
        suffix = _suffix_if_ready(stored, shown.size, pixels)
    is_grey = shown.convert("L").convert("RGB").tobytes() == pixels
    channels, white_level = 1 if is_grey else 3, None
    if isinstance(stored, Samples):
        white_level = stored.white_level()
        channels = 4 if stored.has_fourth_band else channels
        if white_level or stored.has_fourth_band:  # eight bits of RGB do not tell two of these apart
            pixels += stored.values.tobytes()
    thumbnail = thumbnail_of(shown)
    encoding = shown.size, getattr(stored, "format", None), getattr(stored, "quantization", None)
    entry = Entry(
        str(image.file),
        image.split,
        image.label,
        image.groups,
        hashlib.sha256(repr(shown.size).encode() + pixels).digest(),
        Fingerprint(perceptual_hash(thumbnail), zlib.crc32(repr(encoding).encode())),
        shown.size,
        suffix,
        channels,
        white_level,
        _is_flat(shown),
    )
    return entry, thumbnail.tobytes()


def _suffix_if_ready(stored: Stored, size: tuple[int, int], pixels: bytes) -> str | None:
    """A suffix that train.py takes, if its plain `convert` shows these pixels."""
    if isinstance(stored, Samples) or stored.format not in _TIMM_SUFFIXES or stored.size != size:
        return None
    if stored.mode == "P" and stored.has_transparency_data:  # train.py would warn at each read
        return None
    return _TIMM_SUFFIXES[stored.format] if stored.convert("RGB").tobytes() == pixels else None


def _is_flat(image: Image.Image) -> bool:
    levels = np.asarray(image.resize((64, 64), Image.Resampling.NEAREST).convert("L"))
    even_share = np.mean(levels[:, 1:] == levels[:, :-1])
    commonest_share = np.sort(np.bincount(levels.ravel()))[-32:].sum() / levels.size
    return bool(even_share > 0.7 and commonest_share > 0.9)


def unlabelled(entry: Entry) -> Entry:
    """One that `divide` will leave out."""
    return entry._replace(label=None, split=None, groups=())


def name_of(entry: Entry) -> str:
    """The stem of its file, as far as the data set keeps it."""
    return Path(entry.file).stem.encode(errors="replace").decode()[:50]
