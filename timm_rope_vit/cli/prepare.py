"""Turn photos in class folders, or with a table of labels, into a data set that timm's train.py reads rightly."""

import argparse
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from .arguments import MODEL_HELP, fraction, positive

if TYPE_CHECKING:
    from timm_rope_vit.data.prepare import Labeller, Prepared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, help="a folder of images, as it was downloaded")
    parser.add_argument("out", type=Path, help="the folder to write")
    parser.add_argument("--model", help=f"the weights to start from: {MODEL_HELP} (default: AugReg's ViT-S)")
    classes = parser.add_mutually_exclusive_group()
    classes.add_argument("--labels", type=Path, metavar="FILE", help="a CSV or Excel table of files and their classes")
    classes.add_argument("--class-level", type=positive, metavar="N", help="the classes are N folders below the source")
    for column in ("file", "label"):
        parser.add_argument(f"--{column}-column", metavar="NAME", help="its heading or number, if it is not evident")
    parser.add_argument("--train", metavar="FOLDER", help="the split to train on, if its name does not show that")
    parser.add_argument(
        "--validation",
        type=fraction,
        default=0.2,
        help="the share to hold out of each class that has no validation images (default: %(default)s)",
    )
    parser.add_argument("--seed", type=int, default=0, help="decides the split (default: %(default)s)")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier result")


def run(args: argparse.Namespace) -> int:
    from timm_rope_vit.data.prepare import SKIPPED, prepare
    from timm_rope_vit.runs.start import find_start, next_commands

    labeller, start = _labeller(args), find_start(args.model)
    options = {name: getattr(args, name) for name in ("validation", "seed", "overwrite")}
    result = prepare(args.source, args.out, labeller, **options)
    print(f"Wrote {args.out}: {len(result.classes):,} classes; {result.converted:,} images were converted to PNG.")
    _print_classes(result)
    if result.skipped:
        print(f"Skipped, as {args.out / SKIPPED} lists:")
        print(*(f"  {count:7,}  {reason}" for reason, count in result.skipped.most_common()), sep="\n")
    print("To fine-tune and export, with TIMM set to a clone of https://github.com/huggingface/pytorch-image-models:")
    print(*(f"  {command}" for command in next_commands(start, result, args.out)), sep="\n")
    return 0


def _labeller(args: argparse.Namespace) -> "Labeller":
    from timm_rope_vit.data.structure import label_by_folders
    from timm_rope_vit.data.table import label_by_table

    columns = {"file_column": args.file_column, "label_column": args.label_column}
    if args.labels:
        return partial(label_by_table, table=args.labels, train=args.train, **columns)
    if any(columns.values()):
        raise ValueError("--file-column and --label-column name the columns of a table. Add --labels FILE.")
    return partial(label_by_folders, train=args.train, class_level=args.class_level)


def _print_classes(result: "Prepared") -> None:
    splits = [split for split in ("train", "validation", "test") if result.images[split]]
    print(*(f"{split:>10}" for split in splits), " class")
    for name, counts in (*result.classes.items(), ("(all)", result.images)):
        print(*(f"{counts[split]:10,}" for split in splits), f" {name}")
