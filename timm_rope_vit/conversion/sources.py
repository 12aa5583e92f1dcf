"""Load a model from whatever a user calls it: a registered name, or a timm or transformers folder or Hub id."""

import warnings
from pathlib import Path
from typing import Any

import timm
from torch import nn

from ..formats.notes import record_base_model
from ..hub.repository import Repository, explained_loading
from .description import Description
from .from_torchvision import VIDEO_SWINS, load_video_swin
from .from_transformers import describe_saved


def timm_name(source: str) -> str:
    """The name that `timm.create_model` knows this source by."""
    path = Path(source)
    if path.is_dir():
        return f"local-dir:{source}"
    if path.is_file():
        raise ValueError(
            f"{source} is a file. Give a model's folder; `timm-rope-vit export` makes one of a checkpoint."
        )
    if source.startswith(("local-dir:", "hf-hub:")) or timm.is_model(source):
        return source
    if source.count("/") == 1 and source[0] not in "./":
        return f"hf-hub:{source}"
    raise ValueError(f"{source} is not a folder, a Hub id or a model name. `timm-rope-vit list` shows the names.")


def repository_of(source: str) -> Repository | None:
    """The source's folder or Hub repository, unless it is a registered name."""
    scheme, _, location = timm_name(source).partition(":")
    return Repository(location, is_local=scheme == "local-dir") if location else None


def load_model(source: str, **model_args: Any) -> nn.Module:
    """The trained model, in eval mode. A transformers model comes as one of ours."""
    opened = open_source(source, **model_args)
    if isinstance(opened, nn.Module):
        return opened
    if opened.caveat:
        warnings.warn(f"{opened.caveat}, so the outputs differ.", stacklevel=2)
    model: nn.Module = opened.create(pretrained=True, **model_args)
    return model.eval()


def open_source(source: str, **model_args: Any) -> nn.Module | Description:
    """The model if timm can load it, and otherwise the description of transformers' files."""
    repository = repository_of(source)
    with explained_loading(source):
        if repository and "architecture" not in (config := repository.config()):
            return describe_saved(repository, config)
        model: Any = timm.create_model(timm_name(source), pretrained=True, **model_args)
    record_base_model(model.pretrained_cfg)
    _drop_stale_labels(model.pretrained_cfg, source)
    return model.eval()


def open_for_conversion(source: str) -> nn.Module | Description:
    """As `open_source`, and also torchvision's Video Swin by its name."""
    return load_video_swin(source) if source in VIDEO_SWINS and not Path(source).exists() else open_source(source)


def _drop_stale_labels(cfg: dict[str, Any], source: str) -> None:
    """transformers saves a timm model that got a new head with the names of the old one."""
    names = cfg.get("label_names")
    if isinstance(names, list) and len(names) != cfg.get("num_classes", len(names)):
        warnings.warn(
            f"{source} has {len(names)} label_names for {cfg['num_classes']} outputs, so they are left out. "
            "Correct its config.json, or save the model with timm_rope_vit.export.",
            stacklevel=2,
        )
        del cfg["label_names"]
