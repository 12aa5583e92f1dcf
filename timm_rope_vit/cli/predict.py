"""Print the top classes of images or a regressor's values, or write a segmenter's masks."""

import argparse
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .arguments import add_images, model_files, positive

if TYPE_CHECKING:
    from timm_rope_vit.inference.mask_folder import MaskFolder
    from timm_rope_vit.models.timm_api import TimmModel

Entry = dict[str, Any]  # an image, and its classes or an error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_images(parser)
    parser.add_argument("--top", type=positive, default=5, help="how many classes (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print one JSON list, with an entry per image")
    masks = parser.add_argument_group("for a segmenter", "It takes each image whole, and prints its classes' shares.")
    masks.add_argument("--out", type=Path, metavar="FOLDER", help="write NAME.png, in your masks' colours or values")
    masks.add_argument("--overlay", action="store_true", help="also write NAME-overlay.jpg, the mask over the photo")
    masks.add_argument("--areas", action="store_true", help="also write areas.csv, each class's pixels in each image")
    masks.add_argument("--overwrite", action="store_true", help="replace earlier files, but never an input")


def run(args: argparse.Namespace) -> int:
    from timm_rope_vit.data.finding import expand_folders
    from timm_rope_vit.hub.pixels import adopt_white_level
    from timm_rope_vit.hub.tasks import is_segmenter
    from timm_rope_vit.inference.mask_folder import MaskFolder
    from timm_rope_vit.inference.running import open_model
    from timm_rope_vit.system.devices import usable_device
    from timm_rope_vit.system.staging import Inputs

    if (args.overlay or args.areas) and not args.out:
        raise ValueError("--overlay and --areas write files. Add --out with a folder for them.")
    device, files = usable_device(args.device), expand_folders(args.images)
    model = open_model(args.model).to(device)
    folder = None
    if args.out:
        if not is_segmenter(model):
            raise ValueError("--out writes a segmenter's masks, but this model has none. Leave it out, or use --json.")
        options = {"overlays": args.overlay, "areas": args.areas, "overwrite": args.overwrite}
        folder = MaskFolder(args.out, files, args.images, Inputs([*files, *model_files(args.model)]), **options)
    adopt_white_level(model, files)
    entries = _report(
        _segmented(model, files, folder) if is_segmenter(model) else _classified(model, files, args), args
    )
    failures = sum("error" in entry for entry in entries)
    if folder and failures < len(entries):
        folder.write_areas(entries)
        print(f"Wrote {len(entries) - failures:,} masks to {args.out}.", file=sys.stderr if args.json else sys.stdout)
    return int(failures > 0)


def _classified(model: "TimmModel", files: list[str], args: argparse.Namespace) -> Iterator[Entry]:
    from timm_rope_vit.data.images import UnreadableImageError
    from timm_rope_vit.hub.tasks import class_names
    from timm_rope_vit.inference import classify, running

    names = class_names(model, descriptive=True)
    transform = running.native_transform(model) if args.native else running.eval_transform(model)
    for outputs, file in running.run_on_files(model, zip(files, files, strict=True), transform, args.batch_size):
        if isinstance(outputs, UnreadableImageError):
            yield {"image": file, "error": outputs.reason}
        else:
            yield {"image": file, "classes": classify.interpret(model, outputs, names, args.top)}


def _segmented(model: Any, files: list[str], folder: "MaskFolder | None") -> Iterator[Entry]:
    from timm_rope_vit.data.images import UnreadableImageError
    from timm_rope_vit.hub.tasks import class_names, paints_of
    from timm_rope_vit.inference.classify import areas
    from timm_rope_vit.inference.segment import segment

    names = class_names(model) or list(map(str, paints_of(model)))
    for file in files:
        try:
            classes = segment(model, file)
        except UnreadableImageError as error:
            yield {"image": file, "error": error.reason}
            continue
        if folder:
            folder.write(model, file, classes)
        yield {"image": file, "classes": areas(classes, names)}


def _report(results: Iterable[Entry], args: argparse.Namespace) -> list[Entry]:
    entries = []
    try:
        for entry in results:
            entries.append(entry)
            if "error" in entry:
                print(f"{entry['image']}: {entry['error']}", file=sys.stderr)
            elif not args.json:
                print(entry["image"], *map(_line, _shown(entry["classes"], args.top)), sep="\n")
    finally:  # whatever stops the loop, the finished images are reported
        if args.json:
            print(json.dumps(entries, indent=2))
    return entries


def _shown(outputs: list[dict[str, Any]], top: int) -> list[dict[str, Any]]:
    return sorted(outputs, key=lambda output: -output["share"])[:top] if "share" in outputs[0] else outputs


def _line(output: dict[str, Any]) -> str:
    if "value" in output:
        return f"  {output['value']:6.6g}  {output['label']}"
    return f"  {output['share' if 'share' in output else 'probability']:6.1%}  {output['label']}"
