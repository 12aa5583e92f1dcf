"""Turn photos in class folders, or with a table of labels, into a data set that timm's train.py reads rightly."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .arguments import MODEL_HELP, fraction, positive

if TYPE_CHECKING:
    from timm_rope_vit.data.prepare import Prepared
    from timm_rope_vit.data.source.reading import Reading


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, help="a folder of images, as it was downloaded")
    parser.add_argument("out", type=Path, help="the folder to write")
    parser.add_argument("--model", help=f"the weights to start from: {MODEL_HELP} (default: AugReg's ViT-S)")
    parser.add_argument(
        "--validation",
        type=fraction,
        default=0.2,
        help="the share to hold out of each class that has no validation images (default: %(default)s)",
    )
    parser.add_argument("--seed", type=int, default=0, help="decides the split (default: %(default)s)")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace an earlier result; its images keep their splits"
    )

    flags = parser.add_argument_group(
        "where the source does not speak for itself", "A COLUMN is a heading or a number. Level 1 lies in the source."
    )
    several: dict[str, Any] = {"action": "append", "default": []}
    classes = flags.add_mutually_exclusive_group()
    classes.add_argument(
        "--labels", type=Path, metavar="FILE", **several, help="a CSV, Excel or JSONL table of classes; repeatable"
    )
    classes.add_argument("--class-level", type=positive, metavar="N", help="the folders at this level are the classes")
    flags.add_argument("--file-column", metavar="COLUMN", help="names the images")
    flags.add_argument("--label-column", metavar="COLUMN", help="holds the classes")
    flags.add_argument("--split-column", metavar="COLUMN", help="marks the splits")
    flags.add_argument("--ignore-column", metavar="COLUMN", **several, help="means nothing; repeatable")
    flags.add_argument("--train", metavar="NAME", **several, help="a folder, table or value for training; repeatable")
    flags.add_argument("--test", metavar="NAME", **several, help="one for testing; repeatable")
    flags.add_argument(
        "--group-column",
        metavar="COLUMN",
        **several,
        help="names a patient or scene, which stays in one split; repeatable",
    )
    flags.add_argument("--group-level", type=positive, metavar="N", help="the folders at this level do")
    flags.add_argument("--no-groups", action="store_true", help="no other column or level does")


def run(args: argparse.Namespace) -> int:
    from timm_rope_vit.data.prepare import prepare
    from timm_rope_vit.data.prepared import SKIPPED
    from timm_rope_vit.runs.start import find_start, next_commands

    start = find_start(args.model)
    options = {name: getattr(args, name) for name in ("validation", "seed", "overwrite")}
    result = prepare(args.source, args.out, _reading(args), **options)
    print(f"Wrote {args.out}: {len(result.classes):,} classes; {result.converted:,} images were converted to PNG.")
    print(*result.conclusions, sep="\n")
    _print_classes(result)
    if result.skipped:
        print(f"Skipped, as {args.out / SKIPPED} lists:")
        print(*(f"  {count:7,}  {reason}" for reason, count in result.skipped.most_common()), sep="\n")
    print("To fine-tune and export, with TIMM set to a clone of https://github.com/huggingface/pytorch-image-models:")
    print(*(f"  {command}" for command in next_commands(start, result, args.out)), sep="\n")
    return 0


def _reading(args: argparse.Namespace) -> "Reading":
    from timm_rope_vit.data.source.reading import Reading
    from timm_rope_vit.data.source.split_names import SplitNames

    def name(text: str) -> str:
        """A folder or a table may be given by its path."""
        return Path(text).name if Path(text).exists() or (args.source / text).exists() else text

    return Reading(
        tables=tuple(args.labels),
        class_level=args.class_level,
        group_level=args.group_level,
        file_column=args.file_column,
        label_column=args.label_column,
        split_column=args.split_column,
        group_columns=tuple(args.group_column),
        ignored_columns=tuple(args.ignore_column),
        no_groups=args.no_groups,
        split_names=SplitNames(tuple(map(name, args.train)), tuple(map(name, args.test))),
    )


def _print_classes(result: "Prepared") -> None:
    splits = [split for split in ("train", "validation", "test") if result.images[split]]
    print(*(f"{split:>10}" for split in splits), " class")
    for name, counts in (*result.classes.items(), ("(all)", result.images)):
        print(*(f"{counts[split]:10,}" for split in splits), f" {name}")
