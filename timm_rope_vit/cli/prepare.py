"""Turn photos with class folders, a table of labels or masks into a data set, and print the next commands."""

import argparse
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from . import reading
from .arguments import DEFAULT_MODEL, MODEL_HELP, fraction

if TYPE_CHECKING:
    from timm_rope_vit.data.masks.painting import Painting
    from timm_rope_vit.data.prepare import Prepared

_SPLITS = ("train", "validation", "test")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, help="a folder of images, as it was downloaded")
    parser.add_argument("out", type=Path, help="the folder to write")
    parser.add_argument("--model", help=f"the weights to start from: {MODEL_HELP} (default: {DEFAULT_MODEL})")
    parser.add_argument(
        "--validation",
        type=fraction,
        help="the share to hold out of each class that has no validation images (default: 0.2; with masks, 0 if there "
        "are fewer than five or a test split)",
    )
    parser.add_argument("--seed", type=int, default=0, help="decides the split (default: %(default)s)")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace an earlier result; its images keep their splits"
    )
    reading.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from timm_rope_vit.data.prepare import prepare
    from timm_rope_vit.data.prepared import SKIPPED
    from timm_rope_vit.runs.start import check_start, next_steps

    if args.model:
        check_start(args.model)
    options = {name: getattr(args, name) for name in ("validation", "seed", "overwrite")}
    result = prepare(args.source, args.out, reading.from_arguments(args, args.source), **options)
    classes = result.painting.legend.names if result.painting else result.classes
    print(f"Wrote {args.out}: {len(classes):,} classes; {result.converted:,} images were converted to PNG.")
    for conclusion in result.conclusions:
        print(conclusion)
    if result.painting:
        _print_paints(result.painting, result.images)
    else:
        _print_classes(result)
    if result.skipped:
        print(f"Skipped, as {args.out / SKIPPED} lists:")
        print(*(f"  {count:7,}  {reason}" for reason, count in result.skipped.most_common()), sep="\n")
    for purpose, commands in next_steps(args.model, result, args.out):
        print(purpose, *(f"  {command}" for command in commands), sep="\n")
    return 0


def _print_paints(painting: "Painting", images: Counter[str]) -> None:
    names, paints, _ = painting.legend
    print("Images:", ", ".join(f"{images[split]:,} {split}" for split in _SPLITS if images[split]) + ".")
    print(f"{'pixels':>8}  {'paint':>7}  class")
    for share, paint, name in zip(painting.shares, paints, names, strict=True):
        print(f"{share:8.2%}  {paint!s:>7}  {name}")
    if unpainted := round(1 - sum(painting.shares), 4):
        print(f"{unpainted:8.2%}  {'':7}  (unpainted)")


def _print_classes(result: "Prepared") -> None:
    splits = [split for split in _SPLITS if result.images[split]]
    print(*(f"{split:>10}" for split in splits), " class")
    for name, counts in (*result.classes.items(), ("(all)", result.images)):
        print(*(f"{counts[split]:10,}" for split in splits), f" {name}")
