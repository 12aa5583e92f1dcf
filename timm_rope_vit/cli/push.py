"""Upload a model's folder, such as one from `fit` or `export`, to the Hugging Face Hub."""

import argparse
import shlex
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="the model's folder")
    parser.add_argument("repo", metavar="USER/REPO", help="the repository; log in first with `hf auth login`")
    add_options(parser)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--public", action="store_true", help="let anyone download it (default: private)")
    parser.add_argument("--overwrite", action="store_true", help="replace a model that is already there")


def run(args: argparse.Namespace) -> int:
    upload(args.folder, args.repo, args)
    return 0


def upload(folder: Path, repo: str, args: argparse.Namespace) -> None:
    from huggingface_hub import logging
    from huggingface_hub.utils import disable_progress_bars

    from timm_rope_vit import push

    logging.set_verbosity_error()  # it would log every retry
    if not sys.stderr.isatty():
        disable_progress_bars()
    try:
        address = push(folder, repo, public=args.public, overwrite=args.overwrite)
    except (ConnectionError, PermissionError) as error:
        flags = [f"--{name}" for name in ("public", "overwrite") if getattr(args, name)]
        command = shlex.join(["timm-rope-vit", "push", str(folder), repo, *flags])
        raise OSError(f"{error} The folder is intact; retry with `{command}`.") from error
    print(f"Pushed to {address} ({'public' if args.public else 'private'}).")
