"""Resized and recompressed copies share a split, and images that only look alike are left alone."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images

from timm_rope_vit.data.duplicates import _near_hashes

PHOTOS = [Image.fromarray(pixels) for pixels in load_sample_images().images]


def scene(number):
    left, top = 40 * (number // 2 % 10), 90 + 60 * (number // 20)
    return PHOTOS[number % 2].crop((left + 20, top, left + 220, top + 160))


def store(image, file, scale=1, **options):
    Path("photos", file).parent.mkdir(parents=True, exist_ok=True)
    image.resize((round(image.width * scale), round(image.height * scale))).save(Path("photos", file), **options)


def splits():
    """A file's stem in the source -> its split."""
    return {file.stem.rpartition("-")[0]: file.parts[1] for file in Path("data").glob("*/*/*")}


@pytest.mark.parametrize("seed", range(2))
def test_copies_share_a_split(prepared, seed):
    for number in range(20):
        store(scene(number), f"{number % 2}/{number}.png")
        store(scene(number), f"{number % 2}/{number} small.jpg", 0.5, quality=80)
        store(scene(number), f"{number % 2}/{number} poor.jpg", quality=40)
    prepared("--seed", seed)
    found = splits()
    assert all(found[f"{n}"] == found[f"{n} small"] == found[f"{n} poor"] for n in range(20))
    assert Counter(found.values()) == {"train": 48, "validation": 12}


@pytest.mark.parametrize("test_folder", ["test/0", "test"])
def test_a_copy_of_a_test_image_is_left_out_and_listed(prepared, test_folder):
    for number in range(10):
        store(scene(number), f"train/{number % 2}/{number}.png")
    store(scene(0), f"{test_folder}/smaller.jpg", 0.6)
    store(scene(2), f"{test_folder}/same.bmp")
    prepared()
    tested = {"smaller", "same"} if test_folder == "test/0" else set()  # the others have no label
    assert set(splits()) == {str(number) for number in range(10)} - {"0", "2"} | tested
    skipped = Path("data/skipped.txt").read_text()
    assert f"train/0/0.png: a copy of a test image (photos/{test_folder}/smaller.jpg)" in skipped


def look_alike(kind, number):
    noise = np.random.default_rng(number)
    if kind == "texture":
        return Image.fromarray(noise.normal(120, 6, (160, 200, 3)).astype(np.uint8))
    pixels = np.asarray(scene(0)) + noise.normal(0, 2, (160, 200, 3))
    if kind == "defects":
        top, left = noise.integers(0, 150, 2)
        pixels[top : top + 5, left : left + 5] = 0
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize("kind", ["frames", "defects", "texture"])
def test_look_alikes_are_neither_dropped_nor_one_group(prepared, kind):
    for number in range(50):
        store(look_alike(kind, number), f"{'test' if number >= 40 else 'train'}/{number % 2}/{number}.jpg", quality=90)
    prepared()
    assert Counter(splits().values()) == {"train": 32, "validation": 8, "test": 10}


def test_a_copy_is_found_among_look_alikes(prepared):
    for number in range(30):
        store(look_alike("defects", number), f"train/{number % 2}/{number}.png")
    store(look_alike("defects", 4), "test/0/copy.jpg", 0.75, quality=90)
    prepared()
    assert set(splits()) == {str(number) for number in range(30)} - {"4"} | {"copy"}


def test_near_hashes_are_found_and_equal_ones_cost_linear_work():
    draw = np.random.default_rng(0)
    hashes = draw.integers(0, 2**64, 5000, np.uint64)
    flips = np.bitwise_or.reduce(np.uint64(1) << draw.integers(0, 64, (4, 5000), np.uint64))
    pairs = _near_hashes(np.concatenate([hashes, hashes ^ flips]))
    assert np.sum(pairs[:, 1] - pairs[:, 0] == 5000) >= 4995
    assert len(_near_hashes(np.zeros(5000, np.uint64))) <= 64 * 5000
