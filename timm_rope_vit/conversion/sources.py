"""Load a model from whatever a user calls it: a registered name, or a timm or transformers folder or Hub id."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import timm
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from safetensors import SafetensorError
from torch import nn

from ..hub.repository import Repository
from .description import Description
from .from_torchvision import VIDEO_SWINS, load_video_swin
from .from_transformers import describe_saved


def timm_name(source: str) -> str:
    """The name that `timm.create_model` knows this source by."""
    path = Path(source)
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise ValueError(
                f"{source} has no config.json. If it is a run of train.py, `timm-rope-vit export` it first; "
                "if it is a run of transformers, give one of its checkpoint folders."
            )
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


def hub_id(source: str) -> str | None:
    """Where on the Hub the source's weights are, unless they are local."""
    if _is_video_swin(source):
        return None
    scheme, _, name = timm_name(source).partition(":")
    if scheme in ("hf-hub", "local-dir"):
        return name.partition("@")[0] if scheme == "hf-hub" else None
    return getattr(timm.get_pretrained_cfg(source), "hf_hub_id", None)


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
    name = timm_name(source)
    scheme, _, location = name.partition(":")
    with _explained(source):
        if location:
            repository = Repository(location, is_local=scheme == "local-dir")
            config = repository.read_json(repository.file("config.json"))
            if "architecture" not in config:
                if "model_type" not in config:
                    raise ValueError(
                        f"The config.json of {source} is damaged: it has neither timm's architecture nor "
                        "transformers' model_type. Save the model again."
                    )
                return describe_saved(repository, config)
        model: nn.Module = timm.create_model(name, pretrained=True, **model_args)
    return model.eval()


def open_for_conversion(source: str) -> nn.Module | Description:
    """As `open_source`, and also torchvision's Video Swin by its name."""
    return load_video_swin(source) if _is_video_swin(source) else open_source(source)


def _is_video_swin(source: str) -> bool:
    return source in VIDEO_SWINS and not Path(source).exists()


@contextmanager
def _explained(source: str) -> Iterator[None]:
    try:
        yield
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        raise OSError(
            f"{source} is no local folder, and the Hub did not deliver it ({type(error).__name__}). "
            "Check the name and your connection; a private model needs `hf auth login`."
        ) from error
    except (SafetensorError, EOFError) as error:
        raise ValueError(f"The weights of {source} are damaged ({error}). Copy or download them again.") from error
