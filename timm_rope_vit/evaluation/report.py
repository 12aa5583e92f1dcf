"""A sweep's results as a table, a CSV file and a plot."""

import csv
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..hub.card import as_text
from ..system.spreadsheets import as_cell
from ..system.staging import staged
from .sweep import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def write_report(results: Sequence[Result], figure: "Figure", table: Path, sheet: Path, plot: Path) -> None:
    """Replace the three files together. They share a folder."""
    draw(results, figure)
    with staged(table, sheet, plot) as draft:
        draft.write_text(markdown_table(results), encoding="utf-8")
        write_csv(results, draft.with_name(sheet.name))
        figure.savefig(draft.with_name(plot.name), dpi=120)


def markdown_table(results: Sequence[Result]) -> str:
    curves, sizes = _curves(results), _sizes(results)
    rows = [["Top-1 (%)", *sizes], ["---", *["---:"] * len(sizes)]]
    rows += [[as_text(label), *(f"{top1:.1f}" for top1 in curve)] for label, curve in curves.items()]
    rows[-1] += [""] * (len(rows[0]) - len(rows[-1]))  # a sweep that stopped early
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def write_csv(results: Sequence[Result], file: Path) -> None:
    with file.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.writer(stream)
        writer.writerow(field.name for field in dataclasses.fields(Result))
        for result in results:
            row = dataclasses.replace(result, model=as_cell(result.model), top1=round(result.top1, 3))
            writer.writerow(dataclasses.astuple(row))


def draw(results: Sequence[Result], figure: "Figure") -> None:
    axes = figure.subplots()
    curves = _curves(results)
    lines = [axes.plot(_sizes(results), curve, marker="o")[0] for curve in curves.values()]
    axes.set(xlabel="Image size (px)", ylabel="Top-1 accuracy (%)")
    axes.grid(alpha=0.3)
    for text in figure.legend(lines, list(curves), loc="outside right upper", fontsize="small").get_texts():
        text.set_parse_math(False)


def _sizes(results: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(str(r.height) if r.height == r.width else f"{r.height}x{r.width}" for r in results))


def _curves(results: Sequence[Result]) -> dict[str, list[float]]:
    curves: dict[str, list[float]] = {}
    for r in results:
        label = ", ".join(part for part in (r.model, r.coords, r.windows and f"{r.windows} windows") if part)
        curves.setdefault(label, []).append(r.top1)
    return curves
