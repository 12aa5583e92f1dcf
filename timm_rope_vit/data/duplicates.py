"""Find duplicates of a picture, resized or recompressed, without comparing every pair.

A perceptual hash proposes pairs, and their thumbnails confirm them. Frames of one camera can be as close as copies
are, but they come in crowds, and share a size and an encoder, whereas resizing or recompressing changes one of those.
"""

from typing import NamedTuple

import imagehash
import numpy as np
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

THUMBNAIL_SHAPE = (32, 32, 3)
_SORTS, _NEIGHBOURS = 16, 4  # among 100,000 hashes, these find nine in ten pairs that differ in eight bits
_MAX_HASH_DISTANCE = 10  # of 64 bits
_PAIRS_AT_ONCE = 1024

# The largest differences between thumbnails, in levels. Photos at a quarter of their size and JPEG quality 50 pass.
_MAX_COLOUR_RMS = 8
_MAX_GREY_PEAK = 16
_MAX_GREY_PEAK_WITHIN_AN_ENCODING = 5
_MAX_SHARE_OF_CONTRAST = 0.25  # plain textures differ by little, but by as much as they vary
_MAX_COPIES, _MAX_COPIES_WITHIN_AN_ENCODING = 16, 3  # more are a crowd


class Fingerprint(NamedTuple):
    perceptual_hash: int
    encoding: int  # stands for the size, the format and a JPEG's quantisation


def thumbnail_of(image: Image.Image) -> Image.Image:
    return image.convert("RGB").resize(THUMBNAIL_SHAPE[:2], Image.Resampling.LANCZOS, reducing_gap=8)


def perceptual_hash(thumbnail: Image.Image) -> int:
    return int.from_bytes(np.packbits(imagehash.phash(thumbnail).hash).tobytes(), "big")


def find_duplicates(fingerprints: list[Fingerprint], thumbnails: np.ndarray) -> np.ndarray:
    """The (pairs, 2) indices of images that show one picture. `thumbnails` may be mapped from a file."""
    hashes, encodings = np.array(fingerprints, np.uint64).T
    pairs = _near_hashes(hashes)
    pairs = np.unique(np.concatenate([pairs, _near_among_look_alikes(pairs, thumbnails)]), axis=0)
    within_encoding = encodings[pairs[:, 0]] == encodings[pairs[:, 1]]
    distances = np.empty(len(pairs), np.float32)
    for start in range(0, len(pairs), _PAIRS_AT_ONCE):
        chunk = slice(start, start + _PAIRS_AT_ONCE)
        distances[chunk] = _distances(thumbnails[pairs[chunk]], within_encoding[chunk])
    is_close = np.isfinite(distances)
    pairs, distances, within_encoding = pairs[is_close], distances[is_close], within_encoding[is_close]

    in_crowd = _in_crowd(components(len(hashes), pairs), encodings)[pairs[:, 0]]
    may_be_copies = in_crowd & ~within_encoding
    return np.concatenate([pairs[~in_crowd], _mutually_nearest(pairs[may_be_copies], distances[may_be_copies])])


def components(count: int, pairs: np.ndarray) -> np.ndarray:
    """For each of `count` items, a number that it shares with those to which the pairs connect it."""
    graph = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(count, count))
    return connected_components(graph, directed=False)[1]


def _near_hashes(hashes: np.ndarray, max_distance: int = _MAX_HASH_DISTANCE) -> np.ndarray:
    """Sort the hashes with their bits in several orders. In some order, near ones agree on the leading bits."""
    count, draw = len(hashes), np.random.default_rng(0)
    bits = np.unpackbits(hashes.copy().view(np.uint8)).reshape(count, 64)
    found = []
    for _ in range(_SORTS):
        keys = np.packbits(bits[:, draw.permutation(64)].ravel()).view(">u8")
        order = np.lexsort((draw.permutation(count), keys))  # equal hashes meet other neighbours each time
        sorted_bits = bits[order]
        for step in range(1, _NEIGHBOURS + 1):
            is_near = (sorted_bits[step:] != sorted_bits[:-step]).sum(axis=1) <= max_distance
            left, right = order[:-step][is_near], order[step:][is_near]
            found.append(np.minimum(left, right) * count + np.maximum(left, right))
    return np.stack(np.divmod(np.unique(np.concatenate(found)), count), axis=1)


def _near_among_look_alikes(pairs: np.ndarray, thumbnails: np.ndarray) -> np.ndarray:
    """Many look-alikes share one hash, so hash them again by how each differs from their mean."""
    component = components(len(thumbnails), pairs)
    (members,) = np.nonzero(np.bincount(component)[component] > _NEIGHBOURS)
    if not len(members):
        return pairs[:0]
    directions = np.random.default_rng(0).standard_normal((thumbnails[0].size // 3, 64), np.float32)
    directions = directions.repeat(3, axis=0)  # alike for the three colours, which JPEG keeps less well than grey
    chunks = np.array_split(members, -(-len(members) // _PAIRS_AT_ONCE))
    projections = np.concatenate([thumbnails[chunk].reshape(len(chunk), -1) @ directions for chunk in chunks])
    _, crowd, sizes = np.unique(component[members], return_inverse=True, return_counts=True)
    sums = np.zeros((len(sizes), 64))
    np.add.at(sums, crowd, projections)
    is_above_mean = projections > (sums / sizes[:, None])[crowd]
    return members[_near_hashes(np.packbits(is_above_mean).view(np.uint64), 2 * _MAX_HASH_DISTANCE)]


def _distances(thumbnails: np.ndarray, within_encoding: np.ndarray) -> np.ndarray:
    """The RMS grey difference in each of (pairs, 2, height, width, 3). It is infinite for two pictures."""
    colour = thumbnails.reshape(len(thumbnails), 2, -1, 3).astype(np.float32)
    grey = colour @ np.full(3, 1 / 3, np.float32)  # (pairs, 2, pixels)
    colour_rms = np.sqrt(np.square(colour[:, 0] - colour[:, 1]).mean(axis=(1, 2)))
    difference = np.abs(grey[:, 0] - grey[:, 1])
    grey_rms = np.sqrt(np.square(difference).mean(axis=1))
    contrast = grey.std(axis=2).min(axis=1)
    max_peak = np.where(within_encoding, _MAX_GREY_PEAK_WITHIN_AN_ENCODING, _MAX_GREY_PEAK)
    is_close = (colour_rms <= _MAX_COLOUR_RMS) & (difference.max(axis=1) <= max_peak)
    return np.where(is_close & (grey_rms < _MAX_SHARE_OF_CONTRAST * contrast), grey_rms, np.inf)


def _in_crowd(component: np.ndarray, encodings: np.ndarray) -> np.ndarray:
    """For each image, whether its component has too many members to be one picture."""
    is_crowd = np.bincount(component) > _MAX_COPIES
    kinds, counts = np.unique(np.stack([component.astype(np.uint64), encodings], axis=1), axis=0, return_counts=True)
    is_crowd[kinds[counts > _MAX_COPIES_WITHIN_AN_ENCODING, 0]] = True
    return is_crowd[component]


def _mutually_nearest(pairs: np.ndarray, distances: np.ndarray) -> np.ndarray:
    pairs = pairs[np.argsort(distances, kind="stable")]
    _, first_mentions = np.unique(pairs, return_index=True)
    is_nearest = np.zeros(pairs.size, bool)
    is_nearest[first_mentions] = True
    return pairs[is_nearest.reshape(-1, 2).all(axis=1)]
