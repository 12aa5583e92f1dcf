"""Load a model from whatever a user calls it: a registered name, or a timm or transformers folder or Hub id."""

import warnings
from pathlib import Path
from typing import Any

import timm
from torch import nn

from ..formats.format import Config
from ..formats.notes import Cfg, record_base_model
from ..hub.outputs import record_problem_type
from ..hub.repository import Repository, explained_loading
from ..models.timm_api import TimmModel, create_model
from .description import Description
from .from_torchvision import VIDEO_SWINS, load_video_swin
from .from_transformers import describe_saved
from .timm_parts import license_of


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


def load_model(source: str, **model_args: Any) -> TimmModel:
    """The trained model, in eval mode. A transformers model comes as one of ours."""
    opened = open_source(source, **model_args)
    if isinstance(opened, nn.Module):
        return opened
    if opened.caveat:
        warnings.warn(f"{opened.caveat}, so the outputs differ.", stacklevel=2)
    return opened.create(pretrained=True, **model_args).eval()


def open_source(source: str, **model_args: Any) -> TimmModel | Description:
    """The model if timm can load it, and otherwise the description of transformers' files."""
    repository = repository_of(source)
    config = repository.config() if repository else {}
    with explained_loading(source, _hub_id(source, repository)):
        if repository and "architecture" not in config:
            return describe_saved(repository, config)
        model = create_model(timm_name(source), pretrained=True, **model_args)
    cfg = model.pretrained_cfg
    record_base_model(cfg)
    if config.get("model_type") == "timm_wrapper":
        _follow_transformers(cfg, config, source)
    return model.eval()


def open_for_conversion(source: str) -> TimmModel | Description:
    """As `open_source`, with the licence that a copy must carry, and also torchvision's Video Swin by its name."""
    if source in VIDEO_SWINS and not Path(source).exists():
        return load_video_swin(source)
    opened = open_source(source)
    if not isinstance(opened, Description) and not license_of(opened) and (repository := repository_of(source)):
        opened.pretrained_cfg["license"] = repository.license()
    return opened


def _hub_id(source: str, repository: Repository | None) -> str | None:
    return repository.hub_id if repository else getattr(timm.get_pretrained_cfg(source), "hf_hub_id", None)


def _follow_transformers(cfg: Cfg, config: Config, source: str) -> None:
    """Take the labels and task from a folder that transformers saved. Its `pretrained_cfg` is that of the old head."""
    record_problem_type(cfg, config.get("problem_type"))
    if names := config.get("id2label"):
        cfg["label_names"] = [names[index] for index in sorted(names, key=int)]
    names = cfg.get("label_names")
    if isinstance(names, list) and len(names) != cfg["num_classes"]:
        warnings.warn(
            f"transformers saved {source} with the {len(names)} label_names of its old head, and lost the new ones. "
            f"Write the {cfg['num_classes']} new names under label_names, at the top level of its config.json.",
            stacklevel=2,
        )
        del cfg["label_names"]
