"""Replace a ViT's absolute embedding by relative position, from unlabelled photos, and write it as a Hub folder."""

import argparse
from pathlib import Path

from . import convert
from .arguments import MODEL_HELP, add_hardware, positive, size

_SETTINGS = ("img_size", "size_range", "steps", "batch_size", "device", "precision", "seed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help=MODEL_HELP)
    parser.add_argument("photos", help="a folder of images like those that the model will see, or one large image")
    parser.add_argument("out", type=Path, help="the folder to write; to resume a run, repeat its command")
    parser.add_argument("--img-size", type=size, help="the size of the crops (default: the source's, or 16 patches)")
    parser.add_argument(
        "--size-range",
        type=positive,
        nargs=2,
        metavar=("SMALLEST", "LARGEST"),
        help="train the copy to be right at all sizes and shapes between these sides, such as 96 512",
    )
    parser.add_argument("--steps", type=positive, help="default: 500, or 1,000 with --rope, or 1,500 with --size-range")
    parser.add_argument("--seed", type=int, default=0, help="decides the crops (default: %(default)s)")
    add_hardware(parser, batch_size=4)
    convert.add_options(parser)


def run(args: argparse.Namespace) -> int:
    from timm_rope_vit import distil
    from timm_rope_vit.formats.notes import read_note
    from timm_rope_vit.hub.folder import ModelFolder, save_own

    folder, out = ModelFolder(args.out, args.overwrite, [args.source]), args.out.resolve()
    checkpoint = out.with_name(f"{out.name}.unfinished.safetensors")
    options = {name: getattr(args, name) for name in (*_SETTINGS, *convert.OPTIONS)}
    model = distil(args.source, args.photos, checkpoint=checkpoint, **options)
    convert.write(model, folder, save_own, args.source, "Distilled", "Its outputs are not exactly the source's.")
    print(read_note(model.pretrained_cfg, "distilled"))
    checkpoint.unlink(missing_ok=True)
    return 0
