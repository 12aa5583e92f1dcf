"""Measure accuracy over image sizes, under each coordinate rule and window rule."""

import copy
import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from ..hub.folder import model_arguments
from ..hub.pixels import adopt_white_level
from ..inference.running import eval_transform, input_size, open_model, readable, run_on_files
from ..layers.coordinates import CoordinateEncoding
from ..models.backbone import Backbone
from ..models.features import backbone_of
from ..models.timm_api import TimmModel
from ..system.devices import usable_device
from .labelling import Sample, files_by_folder, label_files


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
            samples = label_files(files, model, limit)
            adopt_white_level(model, (file for file, _ in samples))
            runs += [(source, rule, window, model, samples) for window in _window_rules(model, windows)]

    with tqdm(total=sum(len(run[-1]) for run in runs) * len(sizes), unit="image", disable=None) as progress:
        for (source, rule, window, model, samples), size in itertools.product(runs, sizes):
            progress.set_description(f"{Path(source).name} {size[0]}x{size[1]}")
            sized = _with_scaled_windows(model, size) if window == "scaled" else model
            found = hits(sized.to(on_device), samples, size, batch_size, crop_mode, progress)
            yield Result(source, rule, window, *size, len(found), 100 * statistics.fmean(found))


def labelled_files(data: Path, model: TimmModel, limit: int | None) -> list[Sample]:
    """The images under DATA/CLASS/, matched to the model's outputs by name; `limit` takes an even spread."""
    return label_files(files_by_folder(data), model, limit)


def hits(
    model: TimmModel,
    samples: Sequence[Sample],
    size: tuple[int, int],
    batch_size: int,
    crop_mode: str | None,
    progress: tqdm,
) -> list[bool]:
    """For each image that can be read, whether its class comes first."""
    transform = eval_transform(model, size, **({"crop_mode": crop_mode} if crop_mode else {}))
    found = []
    for logits, target in readable(run_on_files(model, samples, transform, batch_size)):
        found.append(int(logits.argmax()) == target)
        progress.update()
    if not found:
        raise ValueError(f"None of the images can be read at {size[0]} x {size[1]}.")
    return found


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
