"""Score a classifier or a segmenter on labelled images that it has not seen, and show where it goes wrong."""

import argparse

from .arguments import MODEL_HELP, add_hardware, add_overwrite, add_source_options, options_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument(
        "data", help="a folder that `prepare` wrote or can read; its test split is scored if it has one"
    )
    parser.add_argument("--html", metavar="FILE", help="write a page that shows the mistakes")
    parser.add_argument("--json", metavar="FILE", help="write the figures and every mistake")
    add_overwrite(parser)
    add_hardware(parser)
    add_source_options(parser)


def run(args: argparse.Namespace) -> int:
    from timm_rope_vit import evaluate

    print(evaluate(**options_of(args)))
    if files := list(filter(None, (args.html, args.json))):
        print(f"Wrote {' and '.join(files)}.")
    return 0
