"""The commands that lead from a prepared data set to an exported model."""

import itertools
import shlex
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import timm
import torch

from ..conversion.describe import describe
from ..conversion.from_transformers import family_of
from ..conversion.sources import repository_of, timm_name
from ..data.prepare import CLASS_MAP, Prepared
from ..downloads import explained_downloads
from ..models.backbone import Backbone

_BATCH_SIZE = 64  # that of the configs
_RUNS = Path("output/train")  # where train.py writes


@dataclass(frozen=True)
class Start:
    """The weights that a run begins from."""

    source: str | None = None  # None is the config's own
    backbone: str = "vit"
    needs_conversion: bool = False
    input_size: tuple[int, ...] | None = (3, 224, 224)  # None where only the conversion shows it


def find_start(source: str | None) -> Start:
    """Check that train.py can begin from this name, Hub id or folder. No weights are downloaded."""
    if source is None:
        return Start()
    repository = repository_of(source)
    if repository and "architecture" not in (config := repository.config()):
        return Start(source, family_of(config).backbone or "vit", needs_conversion=True, input_size=None)
    with explained_downloads(), torch.device("meta"):
        model: Any = timm.create_model(timm_name(source))
    cfg, description = model.pretrained_cfg, describe(model)
    if not any(cfg.get(key) for key in ("hf_hub_id", "url", "file")):
        raise ValueError(f"{source} has no pretrained weights. `timm-rope-vit list` shows the names that have some.")
    if len(model.patch_embed.patch_size) == 3:
        raise ValueError(f"{source} takes clips or volumes, but train.py reads images. Choose an image model.")
    return Start(source, description.backbone, not isinstance(model, Backbone), tuple(description.cfg["input_size"]))


def next_commands(start: Start, data: Prepared, folder: Path) -> list[str]:
    """Shell lines, to be run in order. They name no folder that exists."""
    name = folder.resolve().name.lstrip("-") or "data"
    names = itertools.chain([name], (f"{name}-{count}" for count in itertools.count(2)))
    name = next(filter(_is_unused, names))
    commands = []
    flags: list[object] = ["-c", files("timm_rope_vit.configs") / f"finetune_{start.backbone}.yaml"]
    if start.source and start.needs_conversion:
        commands.append(f"timm-rope-vit convert {shlex.join([start.source, f'{name}-base'])}")
        flags += ["--model", f"local-dir:{name}-base"]
    elif start.source:
        flags += ["--model", timm_name(start.source)]
    flags += [*_data_flags(start, data, folder), "--experiment", name]
    if not torch.cuda.is_available():
        flags += ["--device", "cpu"]
    commands.append(f'timm-rope-vit run "$TIMM/train.py" {shlex.join(map(str, flags))}')
    return [*commands, f"timm-rope-vit export {shlex.join([str(_RUNS / name), f'{name}-model'])}"]


def _is_unused(name: str) -> bool:
    return not any(path.exists() for path in (_RUNS / name, Path(f"{name}-base"), Path(f"{name}-model")))


def _data_flags(start: Start, data: Prepared, folder: Path) -> list[object]:
    folder = folder.absolute() if str(folder).startswith("-") else folder
    flags: list[object] = ["--data-dir", folder, "--class-map", folder / CLASS_MAP, "--num-classes", len(data.classes)]
    if start.input_size is not None and data.channels != start.input_size[0]:
        # Without a size, train.py takes the channels of its images from the pretrained model.
        flags += ["--in-chans", data.channels, "--input-size", data.channels, *start.input_size[1:]]
    elif start.input_size is not None:
        flags += ["--in-chans", data.channels]
    if data.images["train"] < 4 * _BATCH_SIZE:  # train.py drops an incomplete batch, even the only one
        flags += ["--batch-size", max(data.images["train"] // 4, 1)]
    return flags
