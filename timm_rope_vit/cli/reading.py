"""The flags that say how to read a source's classes, splits and groups, for `prepare` and `evaluate`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .arguments import positive

if TYPE_CHECKING:
    from timm_rope_vit.data.source.reading import Reading

_CLASS_FLAGS = ("class_level", "file_column", "label_column", "split_column", "ignore_column", "group_column")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    several: dict[str, Any] = {"action": "append", "default": []}
    masks = parser.add_argument_group("for a segmenter", "Transparent pixels are unpainted, so scribbles are enough.")
    masks.add_argument(
        "--masks",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="PATH",
        help="a folder of masks, or their files, named like the photos; --labels then names their colours or values",
    )
    masks.add_argument(
        "--ignore", metavar="PAINT", **several, help="a value or colour that is unpainted, as 255 or 0,0,0; repeatable"
    )
    flags = parser.add_argument_group(
        "where the source does not speak for itself", "A COLUMN is a heading or a number. Level 1 lies in the source."
    )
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


def from_arguments(args: argparse.Namespace, source: Path) -> "Reading":
    from timm_rope_vit.data.source.reading import Reading
    from timm_rope_vit.data.source.split_names import SplitNames

    def name(text: str) -> str:
        """A folder or a table may be given by its path."""
        return Path(text).name if Path(text).exists() or (source / text).exists() else text

    for flag in _CLASS_FLAGS if args.masks else ():
        if getattr(args, flag):
            raise ValueError(f"With --masks, the classes come from the masks. Leave out --{flag.replace('_', '-')}.")
    return Reading(
        masks=tuple(args.masks),
        ignored_paints=tuple(args.ignore),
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
