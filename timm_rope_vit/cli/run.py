"""Run one of timm's scripts, unmodified, with these models registered, and on the CPU if there is no GPU."""

import argparse
import runpy
import sys
from pathlib import Path

_SCRIPTS_WITH_A_DEVICE = ("train.py", "validate.py", "inference.py", "benchmark.py")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", type=Path, help="train.py, validate.py, ... in a checkout of pytorch-image-models")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")


def run(args: argparse.Namespace) -> int:
    if not args.script.is_file():
        sys.exit(
            f"timm-rope-vit run: no file {args.script}. timm's scripts are not installed with it; "
            "clone https://github.com/huggingface/pytorch-image-models and give the path to one."
        )
    if "--naflex-patchify-channels-first" in args.arguments:  # a batch does not show its order, so no model can tell
        print(
            "timm-rope-vit run: our models read NaFlex patches with channels last. Unless you train from scratch, "
            "leave out --naflex-patchify-channels-first, or their pretrained weights will see scrambled patches.",
            file=sys.stderr,
        )
    from timm_rope_vit.system.downloads import DownloadError, explained_downloads  # the import registers the models

    # Unlike `python SCRIPT`, this keeps the checkout off sys.path, so the script gets the installed timm.
    sys.argv = [str(args.script), *_default_device(args.script, args.arguments), *args.arguments]
    try:
        with explained_downloads():
            runpy.run_path(str(args.script), run_name="__main__")
    except DownloadError as error:
        print(f"timm-rope-vit run: {error}", file=sys.stderr)
        print("`timm-rope-vit prepare --model` prints the commands for a folder or other weights.", file=sys.stderr)
        return 1
    return 0


def _default_device(script: Path, arguments: list[str]) -> list[str]:
    """timm's scripts assume CUDA. A later --device wins over these flags, but a config's would not."""
    import torch
    import yaml

    if script.name not in _SCRIPTS_WITH_A_DEVICE or torch.cuda.is_available():
        return []
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("-c", "--config", type=Path)
    config = parser.parse_known_args(arguments)[0].config
    return [] if config and "device" in yaml.safe_load(config.read_bytes()) else ["--device", "cpu"]
