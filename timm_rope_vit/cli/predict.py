"""Print the top classes of images or a regressor's values, or write a segmenter's masks."""

import argparse
import json
import sys

from .arguments import add_images, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_images(parser)
    parser.add_argument("--top", type=positive, default=5, help="how many classes (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print one JSON list, with an entry per image")
    parser.add_argument("--csv", metavar="FILE", help="write a table with one row per image")
    parser.add_argument("--out", metavar="FOLDER", help="write each mask, or draw where each answer comes from")
    masks = parser.add_argument_group("for a segmenter", "It takes each image whole, and prints its classes' shares.")
    masks.add_argument("--overlay", action="store_true", help="also write NAME-overlay.jpg, the mask over the photo")
    masks.add_argument("--areas", action="store_true", help="also write areas.csv, each class's pixels in each image")
    masks.add_argument("--objects", action="store_true", help="also write objects.csv, each connected region")


def run(args: argparse.Namespace) -> int:
    from timm_rope_vit.api.predict import predictions
    from timm_rope_vit.inference.running import Hardware
    from timm_rope_vit.system.wording import counted

    options = vars(args).copy()
    hardware = Hardware.of(*map(options.pop, ("device", "precision", "batch_size")))
    prints_json, entries = options.pop("json"), []
    try:
        for result in predictions(hardware=hardware, **options):
            entries.append(result.as_json())
            if result.error or not prints_json:
                print(result, file=sys.stderr if result.error else sys.stdout)
    finally:  # whatever stops the loop, the finished images are reported
        if prints_json and entries:
            print(json.dumps(entries, indent=2))
    done = sum("error" not in entry for entry in entries)
    if places := " and ".join(filter(None, (args.out, args.csv))):
        print(f"Wrote {places}, for {counted(done, 'image')}.", file=sys.stderr if prints_json else sys.stdout)
    return int(done < len(entries))
