"""Measure accuracy over image sizes, under each coordinate rule and window rule."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..hub.folder import model_arguments
from ..hub.pixels import adopt_white_level
from ..inference.running import eval_transform, input_size, open_model, outputs_of_samples
from ..layers.coordinates import CoordinateEncoding
from ..models.backbone import Backbone
from ..models.features import backbone_of
from ..models.timm_api import TimmModel
from ..system.devices import usable_device
from .labelling import files_by_folder, label_files
from .scores import score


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
    data: Path,
    sizes: Sequence[tuple[int, int]],
    *,
    coords: Sequence[str] = (),
    windows: Sequence[str] = ("fixed",),
    limit: int | None = None,
    crop_mode: str | None = None,
    batch_size: int = 32,
    device: str = "cpu",
) -> Iterator[Result]:
    """Evaluate every model at every size, giving each result as it is ready. No `coords` means each model's own."""
    on_device, files = usable_device(device), files_by_folder(data)
    runs = []  # load and match everything first, so that a mistake in the last model costs no waiting
    for source in sources:
        for rule, model in _under_rules(source, coords):
            samples, output_of = label_files(files, model, limit)
            adopt_white_level(model, (sample.file for sample in samples))
            runs += [(source, rule, window, model, samples, output_of) for window in _window_rules(model, windows)]

    for (source, rule, window, model, samples, output_of), size in itertools.product(runs, sizes):
        sized = (_with_scaled_windows(model, size) if window == "scaled" else model).to(on_device)
        transform = eval_transform(sized, size, **({"crop_mode": crop_mode} if crop_mode else {}))
        title = f"{Path(source).name} {size[0]}x{size[1]}"
        scores = score(outputs_of_samples(sized, samples, title, batch_size, transform=transform), output_of)
        yield Result(source, rule, window, *size, len(scores.answers), scores.top1)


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
