"""The checkpoint filter behind `pretrained=True`: adapt what the caller asked to change, refuse the rest."""

import re
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from timm.models import adapt_input_conv
from torch import Tensor

from ..layers.patch_embed import resample_kernel
from ..layers.saved_sizes import size_buffer
from . import FORMATS, OURS
from .changed_encodings import NEUTRAL, SLOTS, keys_of, with_encoding, with_mlp_grids
from .conventions import Request
from .format import Format, State, Target
from .notes import without_head
from .tensors import STEM
from .updates import needs_update, with_update
from .vit import PLAIN
from .wrappers import without_wrappers

_NESTS = ("model", "state_dict", "teacher")  # where trainers put the weights
_PIXEL_HEAD = "pixel_head."
_HEADS = (_PIXEL_HEAD, "head.")


def filter_checkpoint(checkpoint: dict[str, Any], model: Any, request: Request) -> State:
    """Fit a checkpoint to `model`, or raise `ValueError`.

    timm loads non-strictly whenever the class count differs, so every backbone key is checked here.

    Args:
        checkpoint: A state dict, perhaps nested under `model` or `state_dict`.
        model: The model that will load the result.
        request: What the caller asked for. Only the arguments named there may differ from the checkpoint's.
    """
    state = without_wrappers(next((checkpoint[key] for key in _NESTS if key in checkpoint), checkpoint))
    cfg: Any = model.pretrained_cfg
    own, windows = model.state_dict(), getattr(model, "window_sizes", None)
    found, state = _unwrap(state)
    _check_axes(found.rename(state) if found else state, model)
    if found and found.backbone == model.family:
        args = request.trained_with(cfg) | {"window_size": windows}
        state = found.translate(state, Target(args, cfg["input_size"][1:]))
    if request.update and needs_update(state):
        state, found = with_update(state, request.update), OURS  # its fingerprint leaves nothing to assume

    if "patch_size" in request.named and STEM in state and state[STEM].shape[2:] != own[STEM].shape[2:]:
        state[STEM] = resample_kernel(state[STEM], model.patch_embed.patch_size)
    if "in_chans" in request.named and STEM in state and state[STEM].ndim == 5:
        state[STEM] = _with_channels(state[STEM], model.in_chans)
        cfg["input_size"] = (model.in_chans, *cfg["input_size"][1:])  # which tells timm that this is done
    if STEM in state:
        patch = state[STEM].shape[-2:]
        trained = [side // patch[axis] for axis, side in enumerate(cfg["input_size"][1:])]
        state = with_mlp_grids(state, own, [*model.patch_embed.grid_size[:-2], *trained])
    if "window_size" in request.named:  # the tables then stretch as they load; RoPE's training grid stays
        for key in state:
            if (match := re.fullmatch(r"layers\.(\d+)\..*\.window", key)) and key in own and windows:
                state[key] = size_buffer(windows[int(match[1])])
    asks_for_head = request.changes("pixel_head_chans") or request.changes("pixel_head_scales")
    swaps_head = asks_for_head and _shapes(_PIXEL_HEAD, state) != _shapes(_PIXEL_HEAD, own)
    if swaps_head:
        state = {key: tensor for key, tensor in state.items() if not key.startswith(_HEADS)}
        state |= {key: tensor for key, tensor in own.items() if key.startswith(_HEADS)}
        _forget_head(cfg, model.num_classes)
    if "global_pool" in request.named or swaps_head:
        _change_pooling(state, own)
    added = [slot for slot in SLOTS if request.changes(slot) and _can_add(slot, request.named[slot], state, own)]
    if "rope" in added and request.may_hide_rope(found, cfg):
        added.remove("rope")
    for slot in added:
        state = with_encoding(state, own, slot, exact=request.named[slot] == NEUTRAL[slot])
    lacks_axial_rope = found in (PLAIN, OURS) and request.is_axial and not keys_of("rope", state)
    if lacks_axial_rope:  # it has no weights, so another library's file would not show it
        state = with_encoding(state, own, "rope", exact=False)
    check_keys(state, own)
    if lacks_axial_rope:
        request.check_states_its_rope()
    if "rel_bias" in added and request.named["rel_bias"] == "alibi":
        warnings.warn('These weights were trained without rel_bias="alibi", so they need fine-tuning.', stacklevel=2)
    if found:
        request.check_conventions(found, cfg)
    _keep_classifier(state, own, cfg)
    return state


def filter_features(checkpoint: State, model: Any, request: Request, keep: State) -> State:
    """The same for a saved `features_only` model. timm wraps and prunes a backbone only after loading it.

    So the checkpoint goes into `keep`, for the wrapper, and what pruning took from it is left as it was built.
    """
    if not any(key.startswith("model.") for key in checkpoint):
        return filter_checkpoint(checkpoint, model, request)
    keep.update(checkpoint)
    saved = {key.removeprefix("model."): tensor for key, tensor in checkpoint.items() if key.startswith("model.")}
    return filter_checkpoint(model.state_dict() | saved, model, request)


def check_keys(state: State, own: State) -> None:
    """Raise unless the two have the same keys, the classifier aside."""
    missing = [key for key in own if key not in state and not key.startswith("head.")]
    unexpected = [key for key in state if key not in own and not key.startswith("head.")]
    if missing or unexpected:
        faults = [f"{what} {summarise(keys)}" for what, keys in (("lacks", missing), ("has extra", unexpected)) if keys]
        raise ValueError(
            f"The checkpoint does not fit this model: it {' and '.join(faults)}. Use the model name and arguments "
            "that it was trained with, or timm_rope_vit.convert to add an encoding or bring over another model."
        )


def summarise(keys: Iterable[str]) -> str:
    """A few distinct keys, with block numbers folded together."""
    kinds = list(dict.fromkeys(re.sub(r"\.\d+\.", ".*.", key) for key in keys))
    return ", ".join(kinds[:4]) + (f" and {len(kinds) - 4} more" if len(kinds) > 4 else "")


def _unwrap(state: State) -> tuple[Format | None, State]:
    """The one model in a checkpoint, and its format. A trainer may have saved it under a prefix such as `model.`."""
    models = list(models_in(state))
    if len(models) > 1:
        raise ValueError(
            f"The checkpoint holds several models, under {' and '.join(repr(prefix) for prefix, *_ in models)}. "
            'Choose the keys of one, and pass them as pretrained_cfg_overlay={"state_dict": ...}.'
        )
    if not models:
        return None, state
    prefix, found, inner = models[0]
    if outside := [key for key in state if not key.startswith(prefix)]:
        warnings.warn(f"Loading the model under {prefix!r}, which leaves out {summarise(outside)}.", stacklevel=2)
    return found, inner


def models_in(state: State, prefix: str = "") -> Iterator[tuple[str, Format, State]]:
    if found := next((candidate for candidate in FORMATS if candidate.matches(state)), None):
        yield prefix, found, state
        return
    for child in dict.fromkeys(key[: key.index(".") + 1] for key in state if "." in key):
        inner = {key.removeprefix(child): tensor for key, tensor in state.items() if key.startswith(child)}
        yield from models_in(inner, prefix + child)


def _check_axes(state: State, model: Any) -> None:
    patch, saved = model.patch_embed.patch_size, tuple(state[STEM].shape[2:]) if STEM in state else ()
    if (len(saved), len(patch)) == (2, 3):
        raise ValueError(
            f"These weights are an image model's, but patch_size={patch} has three axes. Load the image model, "
            f"and inflate it with timm_rope_vit.convert(model, patch_size={(patch[0], *saved)})."
        )
    if (len(saved), len(patch)) == (3, 2):
        raise ValueError(f"These weights have three axes. Pass patch_size={saved}, and a Swin's window_size too.")


def _with_channels(kernel: Tensor, channels: int) -> Tensor:
    """timm adapts the channels of a two-axis kernel only, and would leave a three-axis stem random."""
    return adapt_input_conv(channels, kernel.flatten(2, 3), kernel.shape[1]).unflatten(2, kernel.shape[2:4])


def _can_add(slot: str, value: object, state: State, own: State) -> bool:
    """Whether the weights lack an encoding that starts at zero or has nothing to learn, or have its axial form."""
    saved = keys_of(slot, state)
    if value == "alibi":
        return not saved and all(key.endswith((".slopes", ".train_grid")) for key in keys_of(slot, own))
    is_axial = slot == "rope" and all(state[key].shape[1] == 1 for key in saved if key.endswith(".freqs"))
    return value == NEUTRAL[slot] and (is_axial or not saved)


def _change_pooling(state: State, own: State) -> None:
    """A ViT's last norm sits before or after the pooling; its weights follow it. Attention pooling may be dropped."""
    for source, target in (("norm.", "fc_norm."), ("fc_norm.", "norm.")):
        for name in ("weight", "bias"):
            if source + name in state and source + name not in own and target + name in own:
                state.setdefault(target + name, state.pop(source + name))
    for key in [key for key in state if key.startswith("attn_pool.") and key not in own]:
        del state[key]


def _keep_classifier(state: State, own: State, cfg: dict[str, Any]) -> None:
    """timm goes by the tag's class count, so it would discard a fine-tuned classifier that fits."""
    key = f"{cfg.get('classifier')}.weight"
    if key in state and key in own and state[key].shape == own[key].shape and 0 <= cfg["num_classes"] != len(own[key]):
        _forget_head(cfg, len(own[key]))


def _forget_head(cfg: dict[str, Any], num_classes: int) -> None:
    own_cfg = without_head(cfg) | {"num_classes": num_classes}
    cfg.clear()  # timm holds this very dict
    cfg.update(own_cfg)


def _shapes(prefix: str, state: State) -> dict[str, tuple[int, ...]]:
    return {key: tensor.shape for key, tensor in state.items() if key.startswith(prefix)}
