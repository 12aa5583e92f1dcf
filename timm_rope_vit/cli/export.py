"""Turn a run of timm's train.py into a Hub folder, and optionally upload it."""

import argparse
from pathlib import Path

from . import push
from .arguments import add_format, add_hardware


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, help="train.py's output folder, or one of its checkpoints")
    parser.add_argument("out", type=Path, help="the folder to write")
    parser.add_argument("--data", type=Path, help="the run's data set, if it has moved")
    parser.add_argument("--labels", type=Path, help="a UTF-8 file of class names, one per line, in output order")
    parser.add_argument(
        "--task",
        choices=("classification", "multilabel", "regression"),
        help="what the outputs mean (default: the run's)",
    )
    parser.add_argument("--license", help="the licence to declare (default: that of the base weights)")
    parser.add_argument(
        "--no-check", action="store_true", help="do not score the model again; the card then states no score"
    )
    add_format(parser)
    add_hardware(parser)
    parser.add_argument("--push", metavar="USER/REPO", help="upload the folder to the Hugging Face Hub")
    push.add_options(parser)


def run(args: argparse.Namespace) -> int:
    from huggingface_hub.utils import validate_repo_id

    from timm_rope_vit.inference.running import Hardware
    from timm_rope_vit.runs.export_run import export_run

    if args.push:
        validate_repo_id(args.push)
    elif args.public:
        raise ValueError("--public applies to an upload; add --push USER/REPO.")
    names = ("data", "labels", "task", "license", "no_check", "overwrite", "format", "images")
    hardware = Hardware.of(args.device, args.precision, args.batch_size)
    file, provenance, usage = export_run(args.run, args.out, hardware, **{name: getattr(args, name) for name in names})
    print(f"Wrote {args.out} from {file.name}. {provenance.summary}")
    if usage.sizes:
        print(usage.sizes)
    if score := provenance.score:
        print(score)
    if args.push:
        push.upload(args.out, args.push, args)
    return 0
