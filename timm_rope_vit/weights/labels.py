"""Recover a run's class names, which train.py does not save, in the order of the model's outputs."""

from pathlib import Path

from timm.data import create_dataset
from timm.data.readers.class_map import load_class_map

from .checkpoints import Checkpoint

_REMEDY = "Pass --data with the data set's folder, or --labels with a text file of one name per line."


def read_labels(file: Path) -> list[str]:
    """One name per line, as in timm's class maps."""
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text. Save it as UTF-8, with one class name per line.") from error
    return [name for line in text.split("\n") if (name := line.strip())]


def run_labels(checkpoint: Checkpoint, data: Path | None) -> list[str]:
    """Ask timm for the same class order that training had."""
    args = checkpoint.args
    root = data or checkpoint.locate(args.data_dir or ".")
    if args.class_map:
        file = checkpoint.locate(args.class_map) or (root and root / args.class_map)
        if not file or not file.is_file():
            raise FileNotFoundError(f"The run's class map {args.class_map} is gone. {_REMEDY}")
        index_of = load_class_map(str(file))  # a pickled map is read with no globals allowed
    else:
        if root is None or not root.exists():
            raise FileNotFoundError(f"The class names come from {data or args.data_dir}, which is gone. {_REMEDY}")
        dataset = create_dataset(args.dataset, root=str(root), split=args.train_split)
        index_of = getattr(getattr(dataset, "reader", dataset), "class_to_idx", None)
    if not index_of:
        raise ValueError(f"The run's data set does not name its classes. {_REMEDY}")

    merged: dict[int, list[str]] = {}  # a class map may send several folders to one class
    for name, index in index_of.items():
        if name := str(name).removeprefix("\ufeff"):
            merged.setdefault(index, []).append(name)
    return [", ".join(merged.get(index, [unused_label(index)])) for index in range(max(merged, default=-1) + 1)]


def unused_label(index: int) -> str:
    return f"unused {index}"
