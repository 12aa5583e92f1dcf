"""Make a classifier or a segmenter from a prepared folder, by fitting a head on a frozen backbone. It needs no GPU."""

import argparse

from .arguments import MODEL_HELP, add_hardware, add_overwrite, options_of

_SUSPECTS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", help="a folder that `prepare` wrote")
    parser.add_argument("out", help="the model folder to write, which `evaluate`, `predict` and `push` take")
    parser.add_argument("--model", help=f"the backbone: {MODEL_HELP} (default: vit_relbias_dinov2_small)")
    parser.add_argument("--scales", type=float, nargs="+", help="a segmenter's, such as 1 2 (default: from the masks)")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    add_overwrite(parser)
    add_hardware(parser)


def run(args: argparse.Namespace) -> int:
    from timm_rope_vit import fit

    fitted = fit(**options_of(args))
    print(f"Wrote {args.out}. {fitted.summary}")
    if fitted.evaluation:
        print(fitted.evaluation.for_card())
    if fitted.suspects:
        print("Check these training labels. A head that was fitted on the other images gave each this probability:")
    for image, probability, guess in fitted.suspects[:_SUSPECTS]:
        print(f"  {probability:6.1%}  {image} looks like {guess}")
    return 0
