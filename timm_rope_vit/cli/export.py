"""Turn a run of timm's train.py into a Hub folder, and optionally upload it."""

import argparse
from pathlib import Path

from . import push


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, help="train.py's output folder (its best checkpoint), or one checkpoint")
    parser.add_argument("out", type=Path, help="the folder to write")
    names = parser.add_mutually_exclusive_group()
    names.add_argument("--data", type=Path, help="the run's data set, if it has moved; it gives the class names")
    names.add_argument("--labels", type=Path, help="a UTF-8 file of class names, one per line, in output order")
    parser.add_argument("--license", help="the licence to declare (default: that of the base weights)")
    parser.add_argument("--push", metavar="USER/REPO", help="upload the folder to the Hugging Face Hub")
    push.add_options(parser)


def run(args: argparse.Namespace) -> int:
    from timm_rope_vit.weights.export import export_run

    if args.public and not args.push:
        raise ValueError("--public applies to an upload; add --push USER/REPO.")
    checkpoint = export_run(
        args.run, args.out, data=args.data, labels=args.labels, license=args.license, overwrite=args.overwrite
    )
    score = "" if checkpoint.score is None else f", {checkpoint.metric} {checkpoint.score:.2f}"
    weights = "EMA weights" if checkpoint.is_ema else "weights"
    print(f"Wrote and verified {args.out}: the {weights} of {checkpoint.file.name} (epoch {checkpoint.epochs}{score}).")
    if args.push:
        push.upload(args.out, args.push, args)
    return 0
