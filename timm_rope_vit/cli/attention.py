"""Draw a model's attention over a picture."""

import argparse
from pathlib import Path

from .arguments import MODEL_HELP, add_overwrite, size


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
    add_overwrite(parser)


def run(args: argparse.Namespace) -> int:
    from timm_rope_vit.hub.folder import files_of
    from timm_rope_vit.inference.overlay import draw_attention
    from timm_rope_vit.inference.running import Hardware, Runner, open_model
    from timm_rope_vit.system.outputs import Outputs

    outputs = Outputs("a picture of attention", args.overwrite, [args.image, *files_of(args.model)])
    out, runner = outputs.file(args.out, ".png"), Runner(open_model(args.model), Hardware.of("cpu"))
    figure = draw_attention(runner.model, runner.read(args.image), args.blocks, args.pixel, args.size)
    with outputs.writing(out) as draft:
        figure.savefig(draft, dpi=100)
    print(f"Wrote {out}.")
    return 0
