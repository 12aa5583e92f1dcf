"""Make a classifier or a segmenter from a prepared folder, by fitting a head on a frozen backbone. It needs no GPU."""

import argparse
from pathlib import Path

from .arguments import DEFAULT_MODEL, MODEL_HELP, add_device, check_is_not_the_source, positive

_SUSPECTS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="a folder that `prepare` wrote")
    parser.add_argument("out", type=Path, help="the model folder to write, which `evaluate`, `predict` and `push` take")
    parser.add_argument("--model", default=DEFAULT_MODEL, help=f"the backbone: {MODEL_HELP} (default: %(default)s)")
    parser.add_argument("--batch-size", type=positive, default=32, help="default: %(default)s")
    add_device(parser, prefers_gpu=True)
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier model")


def run(args: argparse.Namespace) -> int:
    from timm_rope_vit.fitting.fit import fit

    check_is_not_the_source(args.out, args.model)
    options = {name: getattr(args, name) for name in ("device", "batch_size", "overwrite")}
    fitted = fit(args.data, args.out, args.model, **options)
    print(f"Wrote {args.out}. {fitted.provenance.summary}")
    print(fitted.provenance.score or "There is no score, since no image that the model has not seen was held out.")
    if fitted.suspects:
        print("Check these training labels. A head that was fitted on the other images gave each this probability:")
    for sample, probability, guess in fitted.suspects[:_SUSPECTS]:
        print(f"  {probability:6.1%}  {sample.file} looks like {guess}")
    return 0
