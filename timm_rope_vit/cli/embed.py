"""Write one vector for each whole image, or its feature map, into a NumPy file."""

import argparse
import sys

from .arguments import add_images, options_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_images(parser)
    parser.add_argument("--out", required=True, metavar="FILE.npz", help="gets `embeddings` and `paths`")
    parser.add_argument("--crop", action="store_true", help="crop each image as the model's config says")
    parser.add_argument(
        "--dense", action="store_true", help="write `features_N`, (rows, columns, width), of image N at its own size"
    )
    parser.add_argument("--picture", action="store_true", help="with --dense, also draw each map as FILE-N.png")


def run(args: argparse.Namespace) -> int:
    from timm_rope_vit import embed
    from timm_rope_vit.system.wording import counted

    results = list(embed(**options_of(args)))
    failures = [result for result in results if result.error]
    for failure in failures:
        print(f"{failure.image}: {failure.error}", file=sys.stderr)
    print(f"Wrote {args.out}: {counted(len(results) - len(failures), 'feature map' if args.dense else 'embedding')}.")
    return int(bool(failures))
