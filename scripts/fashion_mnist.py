"""Write Fashion-MNIST as an image folder: OUT/train/CLASS/*.png and OUT/validation/CLASS/*.png.

The data is Zalando Research's (MIT licence). `apt-get install dataset-fashion-mnist` provides the
four gzipped IDX files that this reads.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

CLASSES = ("T-shirt", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")


def read_idx(file: Path, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=header_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--source", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    args = parser.parse_args()
    if not (args.source / "train-images-idx3-ubyte.gz").is_file():
        parser.error(f"no Fashion-MNIST in {args.source}: install dataset-fashion-mnist, or pass --source")

    for split, stem in (("train", "train"), ("validation", "t10k")):
        images = read_idx(args.source / f"{stem}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        labels = read_idx(args.source / f"{stem}-labels-idx1-ubyte.gz", 8)
        for name in CLASSES:
            (args.out / split / name).mkdir(parents=True, exist_ok=True)
        for index in tqdm(range(len(images)), desc=split, disable=None):
            Image.fromarray(images[index]).save(args.out / split / CLASSES[labels[index]] / f"{index:05}.png")


if __name__ == "__main__":
    main()
