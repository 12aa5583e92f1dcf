"""Bring a timm model over, and add a position encoding to it, without changing what it computes."""

import warnings
from typing import Any

import timm
import torch
from timm.layers import get_device_dtype
from torch import Tensor, nn

from ..models.backbone import Backbone
from ..models.entrypoints import ENTRYPOINTS, default_cfgs
from ..models.layouts import State
from ..models.loading import check_keys
from .describe import Description, describe

_TOLERANCE = 2e-4
_SLOT_KEYS = {"rope": ".rope.", "rel_bias": ".rel_bias.", "abs_pos": "pos_embed"}
_IDENTITY_AT_ZERO = {"rope": "mixed", "rel_bias": "table", "abs_pos": True}
_CARRIED = (
    *("input_size", "test_input_size", "interpolation", "crop_pct", "test_crop_pct", "crop_mode", "mean", "std"),
    *("license", "origin_url", "paper_name", "paper_ids"),
)


def convert(
    model: nn.Module,
    *,
    rope: str | None = None,
    rel_bias: str | None = None,
    abs_pos: bool | None = None,
    exact: bool = True,
) -> nn.Module:
    """Copy a timm ViT, BEiT, RoPE ViT or Swin into one of our registered models.

    The copy has the source's weights, preprocessing, labels and licence, and is checked against it
    on one random image. The source is left untouched.

    Args:
        model: The source. One of ours works too.
        rope: `"mixed"` adds learned frequencies that start at zero, or frees the source's axial ones.
            None keeps what the source has, as for the next two.
        rel_bias: `"table"` adds a bias that starts at zero.
        abs_pos: True adds an absolute embedding that starts at zero.
        exact: False allows a request that changes the function, such as adding axial RoPE or
            dropping an encoding. The result then needs fine-tuning.

    Raises:
        ValueError: The source uses an option that we lack, or the request cannot be exact.
    """
    source = describe(model)
    requested = {"rope": rope, "rel_bias": rel_bias, "abs_pos": abs_pos}
    changes = {slot: value for slot, value in requested.items() if value not in (None, source.args[slot])}
    args: dict[str, Any] = source.args | changes
    name = _closest_entrypoint(source.backbone, args)
    converted: Any = timm.create_model(
        name, pretrained_cfg=_carried_cfg(model, name, args), **args, **get_device_dtype(model)
    )

    losses = [source.caveat] if source.caveat else []
    losses += [
        f"Going from {slot}={source.args[slot]!r} to {value!r} changes what the model computes"
        for slot, value in changes.items()
        if not _is_exact(slot, source.args[slot], value)
    ]
    if losses and exact:
        raise ValueError(f"{'. '.join(losses)}. Pass exact=False (--inexact) to accept that, and fine-tune the result.")
    state = _with_new_encodings(source, changes, converted.state_dict())
    check_keys(state, converted.state_dict())
    converted.load_state_dict(state)
    if losses:
        warnings.warn(f"{'. '.join(losses)}. The converted model needs fine-tuning.", stacklevel=2)
    elif not next(model.parameters()).is_meta:
        _verify(model, converted)
    return converted.train(model.training)


def _is_exact(slot: str, old: object, new: object) -> bool:
    return new == _IDENTITY_AT_ZERO[slot] and old in ("none", False, "axial")


def _with_new_encodings(source: Description, changes: dict[str, Any], fresh: State) -> State:
    state = dict(source.state)
    for slot, value in changes.items():
        old = {key: state.pop(key) for key in list(state) if _SLOT_KEYS[slot] in key}
        for key, tensor in fresh.items():
            if _SLOT_KEYS[slot] not in key:
                continue
            if not tensor.is_floating_point():  # a grid, which stays with the weights
                state[key] = old.get(key, tensor)
            elif _is_exact(slot, source.args[slot], value):
                state[key] = old[key].expand_as(tensor) if key in old else torch.zeros_like(tensor)
            else:
                state[key] = tensor
    return state


def _closest_entrypoint(backbone: str, args: dict[str, Any]) -> str:
    """Every argument is passed explicitly, so the name is only a label; choose the least misleading."""
    if args["rope"] == "none" and args["rel_bias"] != "none":
        family = f"{backbone}_relbias"
    else:
        family = f"{backbone}_rope_{'axial' if args['rope'] == 'axial' else 'mixed'}"
        family += "_ape" * (backbone == "vit" and args["abs_pos"])

    def distance(name: str) -> tuple[int, int]:
        preset = ENTRYPOINTS[name][1]
        deeper = sum(preset.get("depths", ())) - sum(args.get("depths", ()))
        return abs(preset["embed_dim"] - args["embed_dim"]), abs(deeper)

    return min((name for name in ENTRYPOINTS if name.rsplit("_", 1)[0] == family), key=distance)


def _carried_cfg(model: nn.Module, name: str, args: dict[str, Any]) -> dict[str, Any]:
    source, own = getattr(model, "pretrained_cfg", {}), default_cfgs[name].default
    carried = _CARRIED + ("label_names", "label_descriptions") * (source.get("num_classes") == args["num_classes"])
    cfg = {key: source[key] for key in carried if key in source}
    return cfg | {"num_classes": args["num_classes"], "first_conv": own.first_conv, "classifier": own.classifier}


def _verify(source: nn.Module, converted: Backbone) -> None:
    """Catch what reading the modules cannot see, such as a patched `forward` or a hook."""
    shape = (1, converted.in_chans, *converted.patch_embed.img_size)
    images = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(**get_device_dtype(source))
    expected, actual = _evaluate(source, images), _evaluate(converted, images)
    tolerance = max(_TOLERANCE, 16 * torch.finfo(images.dtype).eps) * max(1.0, expected.abs().max().item())
    error = (actual - expected).abs().max().item() if actual.shape == expected.shape else float("inf")
    if not error <= tolerance:
        raise ValueError(
            f"The converted model differs from the source by {error:.2g}, so the source does something that its "
            "modules do not show. Remove its hooks and patches, and convert it in float32."
        )


@torch.no_grad()
def _evaluate(model: nn.Module, images: Tensor) -> Tensor:
    modes = {module: module.training for module in model.modules()}
    try:
        return model.eval()(images).float()
    finally:
        for module, training in modes.items():
            module.training = training
