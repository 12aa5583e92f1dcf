"""Downloads for `prepare`, whose pictures a number identifies, and its result as train.py reads it."""

import re
import shlex
from pathlib import Path

import timm
from PIL import Image


def save(file, number):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (4, 4), (number, 0, 255)).save(file, lossless=True)


def write_table(file, rows):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text("".join(",".join(map(str, row)) + "\n" for row in rows), encoding="utf-8")


def as_train_py_reads(root, split):
    """(class, picture's number) of every image."""
    dataset = timm.data.create_dataset("", str(root), split)
    names = list(dataset.reader.class_to_idx)
    return [(names[dataset[i][1]], dataset[i][0].getpixel((0, 0))[0]) for i in range(len(dataset))]


def placed(root="data"):
    """Picture's number -> (split, class)."""
    splits = [path.name for path in Path(root).iterdir() if path.is_dir()]
    return {number: (split, name) for split in splits for name, number in as_train_py_reads(root, split)}


def suggested(message, flag):
    """The words of the first suggestion in an error that begins with this flag."""
    return shlex.split(re.search(rf"{flag}.*?(?= if |\.\s)", message)[0])
