"""Load a model from whatever a user calls it: a registered name, a folder or a Hub id."""

from json import JSONDecodeError
from pathlib import Path
from typing import Any

import timm
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from safetensors import SafetensorError
from torch import nn


def timm_name(source: str) -> str:
    """The name that `timm.create_model` knows this source by."""
    path = Path(source)
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise ValueError(f"{source} has no config.json. If it is a training run, `timm-rope-vit export` it first.")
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


def load_model(source: str, **model_args: Any) -> nn.Module:
    """The trained model, in eval mode."""
    try:
        model: nn.Module = timm.create_model(timm_name(source), pretrained=True, **model_args)
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        raise OSError(
            f"{source} is no local folder, and the Hub did not deliver it ({type(error).__name__}). "
            "Check the name and your connection; a private model needs `hf auth login`."
        ) from error
    except (KeyError, JSONDecodeError) as error:
        if isinstance(error, KeyError) and error.args != ("architecture",):
            raise
        raise ValueError(
            f"The config.json of {source} is damaged, or is not timm's. For a transformers model, give the "
            "timm name of the same weights, such as vit_small_patch14_dinov2."
        ) from error
    except SafetensorError as error:
        raise ValueError(f"The weights of {source} are damaged ({error}). Copy or download them again.") from error
    return model.eval()
