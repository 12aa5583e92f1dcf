"""Print the top classes of images, or a regressor's values."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from .arguments import MODEL_HELP, add_device, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("images", nargs="+", metavar="image", help="a file of at most 120 megapixels, or a folder")
    parser.add_argument("--top", type=positive, default=5, help="how many classes (default: %(default)s)")
    parser.add_argument("--native", action="store_true", help="do not resize or crop; up to 4.2 megapixels")
    parser.add_argument("--json", action="store_true", help="print one JSON list, with an entry per image")
    add_device(parser)


def run(args: argparse.Namespace) -> int:
    from timm_rope_vit.data.finding import list_images
    from timm_rope_vit.data.images import UnreadableImageError
    from timm_rope_vit.inference import classify

    device = classify.usable_device(args.device)
    files = [str(file) for name in args.images for file in (list_images(Path(name)) if Path(name).is_dir() else [name])]
    model = classify.open_model(args.model).to(device)
    names = classify.class_names(model, descriptive=True)
    transform = None if args.native else classify.eval_transform(model)
    entries: list[dict[str, Any]] = []
    try:
        for file in files:
            try:
                (outputs,) = classify.run_model(model, [classify.preprocess(model, file, transform)])
            except UnreadableImageError as error:
                print(error, file=sys.stderr)
                entries.append({"image": file, "error": error.reason})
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
