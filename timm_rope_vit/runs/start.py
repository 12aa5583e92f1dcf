"""The commands that lead from a prepared data set to a shared model."""

import itertools
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import torch

from ..data.dataset import Dataset
from ..data.prepared import CLASS_MAP
from ..importing.describe import describe
from ..importing.from_transformers import family_of
from ..importing.sources import repository_of, timm_name
from ..models.backbone import Backbone
from ..models.timm_api import create_model
from ..system import shell
from ..system.downloads import explained_downloads
from ..tasks import task_named

_BATCH_SIZE, _MAX_BATCH_SIZE = 8, 64  # the first is the config's
_STEPS_PER_EPOCH = 128  # beyond this many, a larger batch keeps a GPU busy
_RUNS = Path("output/train")  # where train.py writes
_CLONE = "https://github.com/huggingface/pytorch-image-models"


class Step(NamedTuple):
    purpose: str
    commands: list[str]  # shell lines, to be run in order


def check_start(source: str) -> None:
    """Check that `fit` can begin from this name, Hub id or folder. No weights are downloaded."""
    repository = repository_of(source)
    if repository and "architecture" not in (config := repository.config()):
        family_of(config)
        return
    with explained_downloads(), torch.device("meta"):
        model = create_model(timm_name(source))
    describe(model)
    if not any(model.pretrained_cfg.get(key) for key in ("hf_hub_id", "url", "file")):
        raise ValueError(f"{source} has no pretrained weights. `timm-rope-vit list` shows the names that have some.")
    if isinstance(model, Backbone) and model.patch_embed.num_axes == 3:
        raise ValueError(f"{source} takes clips or volumes, but train.py reads images. Choose an image model.")


def next_steps(source: str | None, data: Dataset, folder: Path) -> list[Step]:
    """The route from `folder` on. Its commands write nothing that exists."""
    folder = folder.absolute() if str(folder).startswith("-") else folder
    name = folder.resolve().name.lstrip("-") or "data"
    names = itertools.chain([name], (f"{name}-{count}" for count in itertools.count(2)))
    name, task = next(filter(_is_unused, names)), task_named(data.task)
    model = f"{name}-model"
    fitted = f"{name}-fit" if task.can_fine_tune else model
    fit = _command("fit", folder, fitted, *(["--model", source] if source else []))
    steps = [Step(f"Make {task.model}:", [fit])]
    if task.can_fine_tune:
        flags: list[object] = ["-c", files("timm_rope_vit.configs") / "finetune_fitted.yaml"]
        flags += ["--model", f"local-dir:{fitted}", *_data_flags(data, folder), "--experiment", name]
        train = f"timm-rope-vit run {shell.path_under('TIMM', 'train.py')} {shell.join(flags)}"
        purpose = (
            f"You may use {fitted} in place of {model} below. Or fine-tune it, with TIMM set to a clone of {_CLONE}:"
        )
        steps.append(Step(purpose, [train, _command("export", _RUNS / name, model)]))
    evaluate = _command("evaluate", model, folder, "--html", f"{name}-report.html")
    predict, push = _command("predict", model, "PHOTOS", "--out", "predicted"), _command("push", model, "USER/REPO")
    steps.append(Step("See its score and its mistakes:", [evaluate]))
    return [*steps, Step(f"Use it on new photos with `{predict}`, and share it with `{push}`.", [])]


def _command(*words: object) -> str:
    return shell.join(["timm-rope-vit", *words])


def _is_unused(name: str) -> bool:
    results = (Path(f"{name}-{kind}") for kind in ("fit", "model", "report.html"))
    return not any(path.exists() for path in (_RUNS / name, *results))


def _data_flags(data: Dataset, folder: Path) -> list[object]:
    flags: list[object] = ["--data-dir", folder, "--class-map", folder / CLASS_MAP, "--num-classes", len(data.classes)]
    flags += ["--in-chans", data.channels]
    if data.channels == 4:  # timm would read these as grey, and its colour augmentations take only RGB
        flags += ["--input-img-mode", "RGBA", "--aa=", "--color-jitter", 0]
    images = len(data.only("train").rows)
    batch_size = min(max(images // _STEPS_PER_EPOCH, _BATCH_SIZE), _MAX_BATCH_SIZE)
    batch_size = min(batch_size, max(images // 4, 1))  # train.py drops an incomplete batch, even the only one
    return flags if batch_size == _BATCH_SIZE else [*flags, "--batch-size", batch_size]
