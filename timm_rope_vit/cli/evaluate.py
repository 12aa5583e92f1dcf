"""Score a classifier on labelled images that it has not seen, and show where it goes wrong."""

import argparse
import json
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from . import reading
from .arguments import MODEL_HELP, add_device, model_files, positive

if TYPE_CHECKING:
    from timm_rope_vit.evaluation.evaluate import Evaluation

_WEAKEST = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument(
        "data", type=Path, help="a folder that `prepare` wrote or can read; its test split is scored if it has one"
    )
    parser.add_argument("--html", type=Path, metavar="FILE", help="write a page with the mistakes and confusion matrix")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures and every mistake")
    parser.add_argument("--overwrite", action="store_true", help="replace those files")
    parser.add_argument("--batch-size", type=positive, default=32, help="default: %(default)s")
    add_device(parser, prefers_gpu=True)
    reading.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from timm_rope_vit.data.labelled import samples_to_score
    from timm_rope_vit.evaluation import page
    from timm_rope_vit.evaluation.evaluate import evaluate
    from timm_rope_vit.hub.pixels import recorded_white_level
    from timm_rope_vit.hub.seen_images import read_seen_images
    from timm_rope_vit.inference.running import open_model
    from timm_rope_vit.system.devices import usable_device
    from timm_rope_vit.system.staging import Inputs, new_file, staged

    device = usable_device(args.device)
    split, samples = samples_to_score(args.data, reading.from_arguments(args, args.data))
    inputs = Inputs([*(sample.file for sample in samples), *model_files(args.model), *args.labels])
    asked = {".html": args.html, ".json": args.json}
    files = {suffix: new_file(file, suffix, args.overwrite, inputs) for suffix, file in asked.items() if file}
    if len({file.resolve() for file in files.values()}) < len(files):
        raise ValueError("--html and --json name the same file. Give each its own.")

    model = open_model(args.model).to(device)
    evaluation = evaluate(model, samples, read_seen_images(args.model), args.batch_size)
    images = f"{split} images" if split else "images"
    _print(evaluation, f"{images} of {args.data}")
    texts = {}
    if args.json:
        texts[".json"] = json.dumps({"split": split} | page.as_json(evaluation), indent=2)
    if args.html:
        title = f"{Path(args.model).resolve().name} on the {images} of {args.data.resolve().name}"
        texts[".html"] = page.as_html(evaluation, title, recorded_white_level(model.pretrained_cfg))
    with ExitStack() as drafts:
        for suffix, file in files.items():
            drafts.enter_context(staged(file)).write_text(texts[suffix], "utf-8", errors="backslashreplace")
    if files:
        print(f"Wrote {' and '.join(map(str, files.values()))}.")
    return 0


def _print(evaluation: "Evaluation", images: str) -> None:
    scores = evaluation.scores
    print(f"Top-1 is {scores.top1:.1f} on {len(scores.answers):,} {images}.", scores.in_words(), sep="\n")
    if weakest := [own for own in scores.classes[:_WEAKEST] if own.right < own.images]:
        print("The weakest classes:")
    for own in weakest:
        print(f"  {own.recall:5.1f}  {evaluation.names[own.output]} ({own.right:,} of {own.images:,})")
    for remark in evaluation.remarks:
        print(remark)
