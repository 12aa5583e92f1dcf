"""A classifier's evaluation as JSON, and as one HTML page that needs no other file."""

from collections import Counter, defaultdict
from html import escape
from pathlib import Path
from typing import Any

from ..data.images import read_image
from .evaluate import Evaluation
from .html import figure, page
from .scores import Answer, Scores

_PICTURES, _PICTURE_SIDE = 24, 200
_MAX_NUMBERED_CLASSES = 30  # a larger matrix has small cells, whose counts show under the pointer
_MAX_AXIS_NAME = 28


def as_json(evaluation: Evaluation[Scores]) -> dict[str, Any]:
    scores, names = evaluation.scores, evaluation.names
    return {
        "images": len(scores.answers),
        "top1": scores.top1,
        "interval": scores.interval,
        "balanced_accuracy": scores.balanced_accuracy,
        "majority_share": scores.majority_share,
        "seen_images": evaluation.seen_images,
        "remarks": evaluation.remarks,
        "classes": [{"name": names[own.output], **own._asdict(), "recall": own.recall} for own in scores.classes],
        "mistakes": [
            {
                "image": answer.sample.file,
                "label": names[answer.target],
                "guess": names[answer.guess],
                "probability": answer.confidence,
            }
            for answer in scores.mistakes
        ],
    }


def as_html(evaluation: Evaluation[Scores], title: str, white_level: int | None) -> str:
    scores, names = evaluation.scores, evaluation.names
    pictures = "".join(_picture(answer, names, white_level) for answer in scores.mistakes[:_PICTURES])
    sections = [
        "<h2>The most confident mistakes</h2>",
        f'<div class="pictures">{pictures}</div>' if pictures else "<p>There are none.</p>",
        f'<h2>The classes, weakest first</h2><div class="scroll">{_class_table(scores, names)}</div>',
        "<h2>The confusion matrix</h2><p>A row is a label, and a column is the model's answer.</p>",
        _matrix(scores, names),
    ]
    headline = f"Top-1 is {scores.top1:.1f} on {len(scores.answers):,} images."
    return page(title, headline, scores.in_words(), evaluation.remarks, sections)


def _picture(answer: Answer, names: list[str], white_level: int | None) -> str:
    image, name = read_image(answer.sample.file, 3, white_level), Path(answer.sample.file).name
    image.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    label, guess, file = map(escape, (names[answer.target], names[answer.guess], name))
    caption = f"Labelled <b>{label}</b>, taken for <b>{guess}</b> ({answer.confidence:.0%})<br>{file}"
    return figure(image, name, caption)


def _class_table(scores: Scores, names: list[str]) -> str:
    rows = ["<tr><th>Class<th>Images<th>Right<th>Recall (%)<th>Precision (%)<th>Most often taken for"]
    confusions: defaultdict[int, Counter[str]] = defaultdict(Counter)
    for answer in scores.mistakes:
        confusions[answer.target][names[answer.guess]] += 1
    for own in scores.classes:
        precision = f"{100 * own.right / own.guesses:.1f}" if own.guesses else "never chosen"
        taken_for = "".join(f"{name} ({count})" for name, count in confusions[own.output].most_common(1))
        cells = names[own.output], str(own.images), str(own.right), f"{own.recall:.1f}", precision, taken_for
        rows.append("<tr>" + "".join(f"<td>{escape(cell)}" for cell in cells))
    return f"<table>{''.join(rows)}</table>"


def _matrix(scores: Scores, names: list[str]) -> str:
    """A drawing of only the cells that have images, so that its size does not grow with the square of the classes."""
    counts = Counter((answer.target, answer.guess) for answer in scores.answers)
    images = {own.output: own.images for own in scores.classes}
    outputs = sorted({output for pair in counts for output in pair})
    shows_counts = len(outputs) <= _MAX_NUMBERED_CLASSES
    cell, font = (36, 13) if shows_counts else (12, 10)
    labels = {output: _shortened(names[output]) for output in outputs}
    margin = 16 + round(0.7 * font * max(map(len, labels.values())))
    start = {output: margin + cell * place for place, output in enumerate(outputs)}
    side = cell * len(outputs)

    shapes = [f'<rect x="{margin}" y="{margin}" width="{side}" height="{side}" fill="#f6f7f9"/>']
    for output, label in labels.items():
        middle = start[output] + cell // 2
        shapes.append(f'<text x="{margin - 6}" y="{middle}" text-anchor="end">{escape(label)}</text>')
        shapes.append(f'<text transform="translate({middle} {margin - 6}) rotate(-90)">{escape(label)}</text>')
    for (target, guess), count in counts.items():
        x, y = start[guess], start[target]
        colour, opacity = "#5b9bf0" if target == guess else "#f0654f", 0.25 + 0.75 * count / images[target]
        tip = escape(f"{count:,} of {names[target]} taken for {names[guess]}")
        square = f'x="{x}" y="{y}" width="{cell}" height="{cell}" fill="{colour}" fill-opacity="{opacity:.2f}"'
        number = f'<text x="{x + cell // 2}" y="{y + cell // 2}" text-anchor="middle">{count}</text>'
        shapes.append(f"<g><title>{tip}</title><rect {square}/>{number if shows_counts else ''}</g>")
    size = f'width="{margin + side}" viewBox="0 0 {margin + side} {margin + side}"'
    return f'<svg {size} font-size="{font}" dominant-baseline="central">{"".join(shapes)}</svg>'


def _shortened(name: str) -> str:
    return name if len(name) <= _MAX_AXIS_NAME else name[: _MAX_AXIS_NAME - 1] + "\N{HORIZONTAL ELLIPSIS}"
