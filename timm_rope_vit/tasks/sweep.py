"""Measure accuracy over image sizes and rules, and show it as a table, a CSV file and a plot."""

import copy
import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING

from timm.utils import natural_key

from ..data.dataset import Dataset
from ..hub.card import as_text
from ..hub.folder import model_arguments, read_provenance
from ..hub.outputs import class_names
from ..inference.running import Hardware, Runner, open_model
from ..inference.transforms import eval_transform, input_size
from ..layers.coordinates import CoordinateEncoding
from ..models.backbone import Backbone
from ..models.features import backbone_of
from ..models.timm_api import TimmModel
from ..system.spreadsheets import write_csv
from .classification.scoring import evaluate

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Result:
    model: str
    coords: str  # empty where the rule does not apply
    windows: str
    height: int
    width: int
    images: int
    top1: float


def sweep(
    sources: Sequence[str],
    dataset: Dataset,
    sizes: Sequence[tuple[int, int]],
    hardware: Hardware,
    *,
    coords: Sequence[str] = (),
    windows: Sequence[str] = ("fixed",),
    limit: int | None = None,
    crop_mode: str | None = None,
) -> Iterator[Result]:
    """Evaluate every model at every size, giving each result as it is ready. No `coords` means each model's own."""
    total = len(dataset.rows)
    count = min(limit or total, total)
    spread = replace(dataset, rows=[dataset.rows[index * total // count] for index in range(count)])
    runs = []  # load everything first, so that a mistake in the last model costs no waiting
    for source in sources:
        for rule, model in _under_rules(source, coords):
            if class_names(model) is None and model.num_classes == len(dataset.classes):
                model.pretrained_cfg["label_names"] = sorted(dataset.classes, key=natural_key)  # as in train.py
            runs += [(source, rule, window, model) for window in _window_rules(model, windows)]

    for (source, rule, window, model), size in itertools.product(runs, sizes):
        sized = _with_scaled_windows(model, size) if window == "scaled" else model
        transform = eval_transform(sized, size, **({"crop_mode": crop_mode} if crop_mode else {}))
        runner = Runner(sized, hardware, (row.file for row in spread.rows))
        result = evaluate(runner, spread, read_provenance(source), transform)
        for remark in result.remarks if result.images < count else ():
            warnings.warn(remark, stacklevel=2)
        yield Result(source, rule, window, *size, result.images, result.top1)


def _under_rules(source: str, coords: Sequence[str]) -> Iterator[tuple[str, TimmModel]]:
    model = open_model(source)
    args = model_arguments(model) if isinstance(model, Backbone) else {}
    has_coords = args.get("rope", "none") != "none" or any(isinstance(m, CoordinateEncoding) for m in model.modules())
    own = args.get("coords") or (args["rope_coords"] if has_coords else "")
    if coords and args and args["rope_coords"] != "centered":
        yield from ((rule, open_model(source, coords=rule)) for rule in coords)
    else:
        yield own, model


def _window_rules(model: TimmModel, windows: Sequence[str]) -> Sequence[str]:
    """Only shifted windows can be scaled after training."""
    blocks = model.describe_blocks() if isinstance(model, Backbone) else []
    return windows if any(info.window_mode == "shifted" for info in blocks) else [""]


def _with_scaled_windows(model: TimmModel, size: tuple[int, int]) -> TimmModel:
    """A copy whose windows cover the same share of the image as in training."""
    trained = input_size(model)[1:]
    scaled = copy.deepcopy(model)
    scaled.set_input_size(
        window_size=[
            [max(1, round(side * new / old)) for side, new, old in zip(window, size, trained, strict=True)]
            for window in backbone_of(model).stage_windows()
        ]
    )
    return scaled


def markdown_table(results: Sequence[Result]) -> str:
    curves, sizes = _curves(results), _sizes(results)
    rows = [["Top-1 (%)", *sizes], ["---", *["---:"] * len(sizes)]]
    rows += [[as_text(label), *(f"{top1:.1f}" for top1 in curve)] for label, curve in curves.items()]
    rows[-1] += [""] * (len(rows[0]) - len(rows[-1]))  # a sweep that stopped early
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def write_sheet(results: Sequence[Result], file: Path) -> None:
    rows = (astuple(replace(result, top1=round(result.top1, 3))) for result in results)
    write_csv(file, [field.name for field in fields(Result)], rows)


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
