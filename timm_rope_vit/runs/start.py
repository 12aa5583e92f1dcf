"""The commands that lead from a prepared data set to an exported model."""

import itertools
import statistics
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import torch

from ..data.prepare import Prepared
from ..data.prepared import CLASS_MAP
from ..importing.describe import describe
from ..importing.from_transformers import family_of
from ..importing.sources import repository_of, timm_name
from ..models.backbone import Backbone
from ..models.timm_api import create_model
from ..system import shell
from ..system.downloads import explained_downloads

_BATCH_SIZE = 64  # that of the configs
_RUNS = Path("output/train")  # where train.py writes


@dataclass(frozen=True)
class Start:
    """The weights that a run begins from."""

    source: str | None = None  # None is the config's own
    backbone: str = "vit"
    needs_conversion: bool = False
    channels: int = 3
    size: tuple[int, ...] = (224, 224)  # this and the next two matter only without a conversion
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)


def find_start(source: str | None) -> Start:
    """Check that train.py can begin from this name, Hub id or folder. No weights are downloaded."""
    if source is None:
        return Start()
    repository = repository_of(source)
    if repository and "architecture" not in (config := repository.config()):
        return Start(
            source, family_of(config).backbone or "vit", needs_conversion=True, channels=config.get("num_channels", 3)
        )
    with explained_downloads(), torch.device("meta"):
        model = create_model(timm_name(source))
    cfg, description = model.pretrained_cfg, describe(model)
    if not any(cfg.get(key) for key in ("hf_hub_id", "url", "file")):
        raise ValueError(f"{source} has no pretrained weights. `timm-rope-vit list` shows the names that have some.")
    if isinstance(model, Backbone) and model.patch_embed.num_axes == 3:
        raise ValueError(f"{source} takes clips or volumes, but train.py reads images. Choose an image model.")
    channels, *size = description.cfg["input_size"]
    normalisation = tuple(cfg["mean"]), tuple(cfg["std"])
    return Start(source, description.backbone, not isinstance(model, Backbone), channels, tuple(size), *normalisation)


def next_commands(start: Start, data: Prepared, folder: Path) -> list[str]:
    """Shell lines, to be run in order. They name no folder that exists."""
    name = folder.resolve().name.lstrip("-") or "data"
    names = itertools.chain([name], (f"{name}-{count}" for count in itertools.count(2)))
    name = next(filter(_is_unused, names))
    commands = []
    flags: list[object] = ["-c", files("timm_rope_vit.configs") / f"finetune_{start.backbone}.yaml"]
    if start.source and start.needs_conversion:
        channels = [] if data.channels == start.channels else ["--in-chans", data.channels]
        commands.append(shell.join(["timm-rope-vit", "convert", start.source, f"{name}-base", *channels]))
        flags += ["--model", f"local-dir:{name}-base"]
    elif start.source:
        flags += ["--model", timm_name(start.source)]
    flags += [*_data_flags(start, data, folder), "--experiment", name]
    if not torch.cuda.is_available():
        flags += ["--device", "cpu"]
    commands.append(f"timm-rope-vit run {shell.path_under('TIMM', 'train.py')} {shell.join(flags)}")
    return [*commands, shell.join(["timm-rope-vit", "export", _RUNS / name, f"{name}-model"])]


def _is_unused(name: str) -> bool:
    return not any(path.exists() for path in (_RUNS / name, Path(f"{name}-base"), Path(f"{name}-model")))


def _data_flags(start: Start, data: Prepared, folder: Path) -> list[object]:
    folder = folder.absolute() if str(folder).startswith("-") else folder
    flags: list[object] = ["--data-dir", folder, "--class-map", folder / CLASS_MAP, "--num-classes", len(data.classes)]
    flags += _channel_flags(start, data.channels)
    if data.images["train"] < 4 * _BATCH_SIZE:  # train.py drops an incomplete batch, even the only one
        flags += ["--batch-size", max(data.images["train"] // 4, 1)]
    return flags


def _channel_flags(start: Start, channels: int) -> list[object]:
    flags: list[object] = ["--in-chans", channels]
    if channels != start.channels and not start.needs_conversion:
        # train.py would take the images' channels, and its augmentation's fill colour, from the pretrained model.
        flags += ["--input-size", channels, *start.size]
        flags += ["--mean", f"{statistics.fmean(start.mean):.4g}", "--std", f"{statistics.fmean(start.std):.4g}"]
    if channels == 4:  # timm would read these as grey, and its colour augmentations take only RGB
        flags += ["--input-img-mode", "RGBA", "--aa=", "--color-jitter", 0]
    return flags
