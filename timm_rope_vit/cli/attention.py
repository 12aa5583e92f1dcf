"""Draw a model's attention over a picture."""

import argparse
from pathlib import Path

from .arguments import MODEL_HELP, model_files, size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("image", type=Path)
    parser.add_argument("--blocks", type=int, nargs="+", default=[-1], help="block indices (default: the last)")
    parser.add_argument(
        "--pixel",
        type=int,
        nargs=2,
        metavar=("Y", "X"),
        help="show where this pixel of the picture looks (default: the class token, or the mean over patches)",
    )
    parser.add_argument(
        "--size", type=size, help="run at this size (default: the trained area, in the picture's shape)"
    )
    parser.add_argument("--out", type=Path, default=Path("attention.png"), help="default: %(default)s")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier picture")


def run(args: argparse.Namespace) -> int:
    from timm_rope_vit.inference.overlay import draw_attention
    from timm_rope_vit.inference.running import open_model, read_for
    from timm_rope_vit.system.staging import Inputs, new_file, staged

    out = new_file(args.out, ".png", args.overwrite, Inputs([args.image, *model_files(args.model)]))
    model = open_model(args.model)
    image = read_for(model, args.image)
    figure = draw_attention(model, image, args.blocks, args.pixel, args.size)
    with staged(out) as draft:
        figure.savefig(draft, dpi=100)
    print(f"Wrote {out}.")
    return 0
