"""Score a classifier or a segmenter on labelled images that it has not seen, and show where it goes wrong."""

import argparse
import json
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from . import reading
from .arguments import MODEL_HELP, add_device, model_files, positive

if TYPE_CHECKING:
    from timm_rope_vit.evaluation.evaluate import Evaluation
    from timm_rope_vit.evaluation.overlaps import Overlaps
    from timm_rope_vit.evaluation.scores import Scores

_WEAKEST = 5
_NO_MASKS = "This model is a segmenter. Give --masks, or a folder that `prepare --masks` wrote."
_NO_SEGMENTER = "These images have masks, but the model is no segmenter. Make one with `timm-rope-vit fit`."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument(
        "data", type=Path, help="a folder that `prepare` wrote or can read; its test split is scored if it has one"
    )
    parser.add_argument("--html", type=Path, metavar="FILE", help="write a page that shows the worst mistakes")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures and every mistake")
    parser.add_argument("--overwrite", action="store_true", help="replace those files")
    parser.add_argument("--batch-size", type=positive, default=32, help="default: %(default)s")
    add_device(parser, prefers_gpu=True)
    reading.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from timm_rope_vit.data.labelled import legend_of, samples_to_score
    from timm_rope_vit.evaluation import mask_page, page
    from timm_rope_vit.evaluation.evaluate import evaluate, evaluate_segmenter
    from timm_rope_vit.hub.pixels import recorded_white_level
    from timm_rope_vit.hub.seen_images import read_seen_images
    from timm_rope_vit.hub.tasks import is_segmenter, paints_of
    from timm_rope_vit.inference.running import open_model
    from timm_rope_vit.models.vit import VisionTransformer
    from timm_rope_vit.system.devices import usable_device
    from timm_rope_vit.system.staging import Inputs, new_file, staged

    device = usable_device(args.device)
    flags = reading.from_arguments(args, args.data)
    split, samples = samples_to_score(args.data, flags)
    legend = legend_of(args.data, flags)
    masks = [sample.label for sample in samples] if legend else []
    inputs = Inputs([*(sample.file for sample in samples), *masks, *model_files(args.model), *args.labels])
    asked = {".html": args.html, ".json": args.json}
    files = {suffix: new_file(file, suffix, args.overwrite, inputs) for suffix, file in asked.items() if file}
    if len({file.resolve() for file in files.values()}) < len(files):
        raise ValueError("--html and --json name the same file. Give each its own.")

    model = open_model(args.model).to(device)
    seen, images = read_seen_images(args.model), f"{split} images" if split else "images"
    title = f"{Path(args.model).resolve().name} on the {images} of {args.data.resolve().name}"
    if is_segmenter(model) != bool(legend):
        raise ValueError(_NO_SEGMENTER if legend else _NO_MASKS)
    if legend:
        assert isinstance(model, VisionTransformer)
        of_pixels = evaluate_segmenter(model, samples, seen, legend)
        _print_overlaps(of_pixels, f"{images} of {args.data}")
        as_json = partial(mask_page.as_json, of_pixels)
        as_html = partial(mask_page.as_html, of_pixels, title, paints=paints_of(model))
    else:
        of_images = evaluate(model, samples, seen, args.batch_size)
        _print_scores(of_images, f"{images} of {args.data}")
        as_json, as_html = partial(page.as_json, of_images), partial(page.as_html, of_images, title)
    texts = {}
    if args.json:
        texts[".json"] = json.dumps({"split": split} | as_json(), indent=2)
    if args.html:
        texts[".html"] = as_html(recorded_white_level(model.pretrained_cfg))
    with ExitStack() as drafts:
        for suffix, file in files.items():
            drafts.enter_context(staged(file)).write_text(texts[suffix], "utf-8", errors="backslashreplace")
    if files:
        print(f"Wrote {' and '.join(map(str, files.values()))}.")
    return 0


def _print_overlaps(evaluation: "Evaluation[Overlaps]", images: str) -> None:
    overlaps = evaluation.scores
    print(f"The mIoU is {overlaps.mean_iou:.1f} on {len(overlaps.images):,} {images}.", overlaps.in_words(), sep="\n")
    print("Each class's IoU, the weakest first:")
    for own in overlaps.classes:
        print(f"  {own.iou:5.1f}  {evaluation.names[own.output]}")
    for remark in evaluation.remarks:
        print(remark)


def _print_scores(evaluation: "Evaluation[Scores]", images: str) -> None:
    scores = evaluation.scores
    print(f"Top-1 is {scores.top1:.1f} on {len(scores.answers):,} {images}.", scores.in_words(), sep="\n")
    if weakest := [own for own in scores.classes[:_WEAKEST] if own.right < own.images]:
        print("The weakest classes:")
    for own in weakest:
        print(f"  {own.recall:5.1f}  {evaluation.names[own.output]} ({own.right:,} of {own.images:,})")
    for remark in evaluation.remarks:
        print(remark)
