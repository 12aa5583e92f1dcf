"""Print the top classes of images."""

import argparse
import json
import sys
from typing import Any

from .arguments import MODEL_HELP, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("images", nargs="+", metavar="image", help="at most 120 megapixels each")
    parser.add_argument("--top", type=positive, default=5, help="how many classes (default: %(default)s)")
    parser.add_argument("--native", action="store_true", help="keep each image's own shape, up to 4.2 megapixels")
    parser.add_argument("--json", action="store_true", help="print one JSON list, with an entry per image")


def run(args: argparse.Namespace) -> int:
    from timm_rope_vit.inference.classify import class_names, input_size, prepare, top_classes
    from timm_rope_vit.inference.images import read_image
    from timm_rope_vit.weights.sources import load_model

    model = load_model(args.model)
    names, channels = class_names(model, descriptive=True), input_size(model)[0]
    entries: list[dict[str, Any]] = []
    for file in args.images:
        try:
            batch = prepare(model, read_image(file, channels), args.native)
        except ValueError as error:
            message = str(error).removeprefix(f"{file}: ")
            print(f"{file}: {message}", file=sys.stderr)
            entries.append({"image": file, "error": message})
            continue
        classes = [
            {"label": names[index] if names else str(index), "index": index, "probability": probability}
            for index, probability in top_classes(model, batch, args.top)
        ]
        entries.append({"image": file, "classes": classes})
        if not args.json:
            print(file, *(f"  {c['probability']:6.1%}  {c['label']}" for c in classes), sep="\n")
    if args.json:
        print(json.dumps(entries, indent=2))
    return int(any("error" in entry for entry in entries))
