"""Bring a pretrained model over, optionally adding an encoding or a third axis, and write it as a Hub folder."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from .arguments import add_format, add_overwrite, positive

if TYPE_CHECKING:
    from timm_rope_vit.hub.folder import ModelFolder, Save
    from timm_rope_vit.models.backbone import Backbone

OPTIONS = ["rope", "rel_bias", "abs_pos", "coords", "window_size", "global_attn_indexes", "pyramid", "in_chans"]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rope", choices=("mixed", "axial", "none"), help="adding mixed RoPE is exact")
    parser.add_argument("--rel-bias", choices=("table", "alibi", "none"), help="adding a table is exact")
    parser.add_argument("--abs-pos", action=argparse.BooleanOptionalAction, help="add or drop the absolute embedding")
    parser.add_argument("--coords", choices=("index", "rescaled"), help="a larger image is more scene, or more detail")
    parser.add_argument("--window-size", type=int, metavar="PATCHES", help="attend within windows; 0 is no windows")
    parser.add_argument("--global-attn-indexes", type=int, nargs="*", metavar="BLOCK", help="blocks with no windows")
    parser.add_argument("--pyramid", action=argparse.BooleanOptionalAction, help="give features at strides 4 to 32")
    parser.add_argument("--in-chans", type=positive, metavar="BANDS", help="take this many input channels")
    add_overwrite(parser)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", help="a timm name, swin3d_t, swin3d_s, swin3d_b, or a timm or transformers folder or Hub id"
    )
    parser.add_argument("out", type=Path, help="the folder to write")
    add_options(parser)
    add_format(parser)
    parser.add_argument(
        "--patch-size",
        type=positive,
        nargs=3,
        metavar=("DEPTH", "HEIGHT", "WIDTH"),
        help="inflate an image model into one for clips and volumes",
    )
    parser.add_argument("--inexact", action="store_true", help="allow a change that needs fine-tuning afterwards")


def run(args: argparse.Namespace) -> int:
    from timm_rope_vit import convert
    from timm_rope_vit.exporting.export import saver
    from timm_rope_vit.hub.folder import ModelFolder

    save, folder = saver(args.format, args.images), ModelFolder(args.out, args.overwrite, [args.source])
    options = {name: getattr(args, name) for name in OPTIONS}
    model = convert(args.source, **options, patch_size=args.patch_size, exact=not args.inexact)
    write(model, folder, save, args.source, "Converted", _outcome(args))
    return 0


def write(model: "Backbone", folder: "ModelFolder", save: "Save", source: str, verb: str, outcome: str) -> None:
    from timm_rope_vit.formats.notes import read_note
    from timm_rope_vit.hub.card import Provenance, architecture_in_words, as_text
    from timm_rope_vit.hub.folder import local_folder, read_provenance
    from timm_rope_vit.importing.timm_parts import drop_rates
    from timm_rope_vit.tasks import card_of

    base_model = None if local_folder(source) else read_note(model.pretrained_cfg, "base_model")
    summary = f"{verb} from {as_text(base_model or 'another model')}. {outcome}"
    provenance = Provenance(summary, seen_images=read_provenance(source).seen_images)
    usage = folder.write(model, card_of(model), provenance, save, drop_rates(model))
    print(f"Wrote and verified {folder.path}, {architecture_in_words(model)}. {outcome}")
    if usage.sizes:
        print(f"The export needs no plugin. {usage.sizes}")


def _outcome(args: argparse.Namespace) -> str:
    if args.inexact:
        return "It may need fine-tuning."
    where = " at the size that its preprocessing gives" if args.window_size or args.coords else ""
    if args.in_chans:
        inputs = " of a grey image" if args.in_chans == 1 else " of the source's channels, which come first"
        where = f"{inputs},{where}" if where else inputs
    if args.patch_size:
        return f"On a still clip that is one patch deep, it computes what the source does{where}."
    return f"It computes the same function{where}."
