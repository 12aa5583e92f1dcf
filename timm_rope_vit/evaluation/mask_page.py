"""A segmenter's evaluation as JSON, and as one HTML page that needs no other file."""

from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..data.images import read_image
from ..data.masks.paints import UNPAINTED, Paint, hex_colours, shown_colours
from .evaluate import Evaluation
from .html import figure, page
from .overlaps import Overlaps, Shown


def as_json(evaluation: Evaluation[Overlaps]) -> dict[str, Any]:
    overlaps, names = evaluation.scores, evaluation.names
    worst_first = sorted(overlaps.images, key=lambda image: image.mean_iou)
    return {
        "images": len(overlaps.images),
        "miou": overlaps.mean_iou,
        "interval": overlaps.interval,
        "pixel_accuracy": overlaps.pixel_accuracy,
        "seen_images": evaluation.seen_images,
        "remarks": evaluation.remarks,
        "classes": [{"name": names[own.output], **own._asdict(), "iou": own.iou} for own in overlaps.classes],
        "each_image": [{"image": image.sample.file, "miou": image.mean_iou} for image in worst_first],
    }


def as_html(evaluation: Evaluation[Overlaps], title: str, white_level: int | None, paints: list[Paint]) -> str:
    overlaps = evaluation.scores
    sections = [
        f'<h2>The classes, weakest first</h2><div class="scroll">{_class_table(evaluation, paints)}</div>',
        "<h2>The worst images</h2><p>Unpainted pixels are left blank, and count for nothing.</p>",
        *(_trio(shown, shown_colours(paints), white_level) for shown in overlaps.worst),
    ]
    headline = f"The mIoU is {overlaps.mean_iou:.1f} on {len(overlaps.images):,} images."
    return page(title, headline, overlaps.in_words(), evaluation.remarks, sections)


def _class_table(evaluation: Evaluation[Overlaps], paints: list[Paint]) -> str:
    rows, colours = ["<tr><th>Class<th>IoU (%)<th>Painted pixels<th>Recall (%)<th>Precision (%)"], hex_colours(paints)
    for own in evaluation.scores.classes:
        swatch = f'<span class="swatch" style="background: {colours[own.output]}"></span>'
        recall = f"{100 * own.right / own.pixels:.1f}" if own.pixels else "never painted"
        precision = f"{100 * own.right / own.guesses:.1f}" if own.guesses else "never chosen"
        cells = swatch + escape(evaluation.names[own.output]), f"{own.iou:.1f}", f"{own.pixels:,}", recall, precision
        rows.append("<tr>" + "".join(f"<td>{cell}" for cell in cells))
    return f"<table>{''.join(rows)}</table>"


def _trio(shown: Shown, colours: np.ndarray, white_level: int | None) -> str:
    file = shown.overlap.sample.file
    height, width = shown.painted.shape
    name, photo = Path(file).name, read_image(file, 3, white_level).resize((width, height))
    figures = (
        figure(photo, name, escape(name)),
        figure(_coloured(shown.painted, colours), name, "Its mask", "png"),
        figure(_coloured(shown.guessed, colours), name, f"The model's (mIoU {shown.overlap.mean_iou:.1f})", "png"),
    )
    return f'<div class="trio">{"".join(figures)}</div>'


def _coloured(classes: np.ndarray, colours: np.ndarray) -> Image.Image:
    image = Image.fromarray(colours.take(classes, axis=0, mode="clip"))
    image.putalpha(Image.fromarray(classes != UNPAINTED))
    return image
