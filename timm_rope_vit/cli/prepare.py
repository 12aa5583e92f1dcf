"""Turn photos with class folders, a table of labels or masks into a data set, and print the next commands."""

import argparse
from collections import Counter

from .arguments import MODEL_HELP, add_overwrite, add_source_options, fraction, options_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a folder of images, as it was downloaded, or a manifest")
    parser.add_argument("out", help="the folder to write")
    parser.add_argument("--model", help=f"the weights to start from: {MODEL_HELP}")
    parser.add_argument(
        "--validation",
        type=fraction,
        help="the share to hold out of each class that has no validation images (default: 0.2; with masks, 0 if there "
        "are fewer than 25 or a test split)",
    )
    parser.add_argument("--seed", type=int, default=0, help="decides the split (default: %(default)s)")
    add_overwrite(parser)
    add_source_options(parser)


def run(args: argparse.Namespace) -> int:
    from timm_rope_vit import prepare
    from timm_rope_vit.data.prepared import SKIPPED
    from timm_rope_vit.data.rows import SPLITS
    from timm_rope_vit.system.wording import counted

    result = prepare(**options_of(args))
    dataset, images = result.dataset, Counter(str(row.split) for row in result.dataset.rows)
    print(f"Wrote {args.out}: {len(dataset.classes):,} classes; {counted(result.converted, 'image')} converted to PNG.")
    for conclusion in result.log.conclusions:
        print(conclusion)
    splits = [split for split in SPLITS if images[split]]
    table = [[*splits], *([f"{counts[split]:,}" for split in splits] for counts in (*result.counts.values(), images))]
    if dataset.masks:
        shares = ["pixels", *(f"{share:.2%}" for share in (*result.shares, sum(result.shares)))]
        values = ["value", *map(str, dataset.masks.values), ""]
        table = [[*row, share, value] for row, share, value in zip(table, shares, values, strict=True)]
    for row, name in zip(table, ["class", *result.counts, "(all)"], strict=True):
        print(*(f"{cell:>10}" for cell in row), f" {name}")
    if result.log.skipped:
        print(f"Skipped, as {result.folder / SKIPPED} lists:")
        print(*(f"  {count:7,}  {reason}" for reason, count in result.log.reasons().most_common()), sep="\n")
    for purpose, commands in result.next_steps:
        print(purpose, *(f"  {command}" for command in commands), sep="\n")
    return 0
