"""The checkpoint filter behind `pretrained=True`: adapt what the caller asked to change, refuse the rest."""

import re
from collections.abc import Collection, Iterable
from typing import Any

import torch
from timm.layers import resample_patch_embed
from timm.models import clean_state_dict

from ..layers.checks import saved_size
from ..layers.window_attention import WindowAttention
from .backbone import Backbone
from .layouts import State, from_published

_STEM = "patch_embed.proj.weight"


def filter_checkpoint(checkpoint: dict[str, Any], model: Backbone, requested: Collection[str]) -> State:
    """Fit a checkpoint to `model`, or raise `ValueError`.

    timm loads non-strictly whenever the class count differs, so every backbone key is checked here.

    Args:
        checkpoint: A state dict, perhaps nested under `model` or `state_dict`.
        model: The model that will load the result.
        requested: The arguments that the caller named. Only these may differ from the checkpoint's.
    """
    state = clean_state_dict(checkpoint.get("model", checkpoint.get("state_dict", checkpoint)))
    cfg: Any = model.pretrained_cfg
    state = from_published(state, model, cfg["input_size"][1:])
    own = model.state_dict()

    if "patch_size" in requested and _STEM in state and state[_STEM].shape[2:] != own[_STEM].shape[2:]:
        state[_STEM] = resample_patch_embed(state[_STEM], list(model.patch_embed.patch_size))
    if "window_size" in requested:
        _change_windows(state, model)
    if "global_pool" in requested:
        _change_pooling(state, own)
    check_keys(state, own)
    return state


def check_keys(state: State, own: State) -> None:
    """Raise unless the two have the same keys, the classifier aside."""
    missing = [key for key in own if key not in state and not key.startswith("head.")]
    unexpected = [key for key in state if key not in own and not key.startswith("head.")]
    if missing or unexpected:
        faults = [f"{what} {summarise(keys)}" for what, keys in (("lacks", missing), ("has extra", unexpected)) if keys]
        raise ValueError(
            f"The checkpoint does not fit this model: it {' and '.join(faults)}. Use the model name and arguments "
            "that it was trained with, or timm_rope_vit.convert to add an encoding or bring over a timm model."
        )


def summarise(keys: Iterable[str]) -> str:
    """A few distinct keys, with block numbers folded together."""
    kinds = list(dict.fromkeys(re.sub(r"\.\d+\.", ".*.", key) for key in keys))
    return ", ".join(kinds[:4]) + (f" and {len(kinds) - 4} more" if len(kinds) > 4 else "")


def _change_windows(state: State, model: Backbone) -> None:
    """Let weights into another window. The tables then stretch as they load; RoPE's training grid stays."""
    for name, module in model.named_modules():
        saved = state.get(f"{name}.window")
        if isinstance(module, WindowAttention) and saved is not None and saved_size(saved) != module.window_size:
            state[f"{name}.window"] = torch.tensor(module.window_size, device=saved.device)


def _change_pooling(state: State, own: State) -> None:
    """A ViT's last norm sits before or after the pooling; its weights follow it. Attention pooling may be dropped."""
    for source, target in (("norm.", "fc_norm."), ("fc_norm.", "norm.")):
        for name in ("weight", "bias"):
            if source + name in state and source + name not in own and target + name in own:
                state.setdefault(target + name, state.pop(source + name))
    for key in [key for key in state if key.startswith("attn_pool.") and key not in own]:
        del state[key]
