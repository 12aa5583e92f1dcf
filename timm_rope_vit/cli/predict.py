"""Print the top classes of images, or a regressor's values."""

import argparse
import json
import sys
from typing import Any

from .arguments import add_images, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_images(parser)
    parser.add_argument("--top", type=positive, default=5, help="how many classes (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print one JSON list, with an entry per image")


def run(args: argparse.Namespace) -> int:
    from timm_rope_vit.data.finding import expand_folders
    from timm_rope_vit.data.images import UnreadableImageError
    from timm_rope_vit.hub.pixels import adopt_white_level
    from timm_rope_vit.hub.tasks import class_names
    from timm_rope_vit.inference import classify, running
    from timm_rope_vit.system.devices import usable_device

    device, files = usable_device(args.device), expand_folders(args.images)
    model = running.open_model(args.model).to(device)
    names = class_names(model, descriptive=True)
    adopt_white_level(model, files)
    transform = running.native_transform(model) if args.native else running.eval_transform(model)
    entries: list[dict[str, Any]] = []
    try:
        for outputs, file in running.run_on_files(model, zip(files, files, strict=True), transform, args.batch_size):
            if isinstance(outputs, UnreadableImageError):
                print(outputs, file=sys.stderr)
                entries.append({"image": file, "error": outputs.reason})
                continue
            entries.append({"image": file, "classes": classify.interpret(model, outputs, names, args.top)})
            if not args.json:
                print(file, *map(_line, entries[-1]["classes"]), sep="\n")
    finally:  # whatever stops the loop, the finished images are reported
        if args.json:
            print(json.dumps(entries, indent=2))
    return int(any("error" in entry for entry in entries))


def _line(output: dict[str, Any]) -> str:
    number = f"{output['value']:6.6g}" if "value" in output else f"{output['probability']:6.1%}"
    return f"  {number}  {output['label']}"
