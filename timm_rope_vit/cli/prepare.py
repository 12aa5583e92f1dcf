"""Turn a folder of class folders into a data set that timm's train.py reads rightly."""

import argparse
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from .arguments import fraction
from .config import shipped_configs

if TYPE_CHECKING:
    from timm_rope_vit.data.prepare import Prepared

_BATCH_SIZE, _IMG_SIZE = 64, 224  # those of the config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, help="one subfolder of images per class, or train/ and val/ of such")
    parser.add_argument("out", type=Path, help="the folder to write")
    parser.add_argument(
        "--validation",
        type=fraction,
        default=0.2,
        help="the share to hold out of each class that has no validation images (default: %(default)s)",
    )
    parser.add_argument("--seed", type=int, default=0, help="decides the split (default: %(default)s)")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier result")


def run(args: argparse.Namespace) -> int:
    from timm_rope_vit.data.prepare import SKIPPED, prepare

    result = prepare(args.source, args.out, validation=args.validation, seed=args.seed, overwrite=args.overwrite)
    counts = ", ".join(f"{count:,} in {split}" for split, count in sorted(result.images.items()))
    names = ", ".join(result.classes[:10]) + ", ..." * (len(result.classes) > 10)
    print(f"Wrote {args.out}: {len(result.classes):,} classes ({names}).")
    print(f"Images: {counts}; {result.converted:,} of them were converted to PNG.")
    if result.skipped:
        print(f"Skipped, as {args.out / SKIPPED} lists:")
        print(*(f"  {count:7,}  {reason}" for reason, count in result.skipped.most_common()), sep="\n")
    print("To fine-tune on it, with TIMM set to a clone of https://github.com/huggingface/pytorch-image-models:")
    print(f'  timm-rope-vit run "$TIMM/train.py" {shlex.join(map(str, _training_flags(result, args.out)))}')
    return 0


def _training_flags(result: "Prepared", out: Path) -> list[object]:
    import torch

    from timm_rope_vit.data.prepare import CLASS_MAP

    flags: list[object] = ["-c", shipped_configs()["finetune_vit"], "--data-dir", out, "--class-map", out / CLASS_MAP]
    flags += ["--num-classes", len(result.classes), "--in-chans", result.channels]
    if result.channels == 1:  # without a size, train.py takes the channels of its images from the pretrained model
        flags += ["--img-size", _IMG_SIZE]
    if result.images["train"] < 4 * _BATCH_SIZE:  # train.py drops an incomplete batch, even the only one
        flags += ["--batch-size", max(result.images["train"] // 4, 1)]
    return flags if torch.cuda.is_available() else [*flags, "--device", "cpu"]
