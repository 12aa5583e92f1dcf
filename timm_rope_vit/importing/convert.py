"""Bring a model over, and add a position encoding or a third axis, without changing what it computes."""

import operator
import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from timm.layers import get_device_dtype
from torch import nn

from ..formats.changed_encodings import is_exact_change, with_encoding, with_mlp_grids
from ..formats.format import Args, State
from ..formats.loading import check_keys
from ..formats.tensors import STEM
from ..hub.inputs import input_shape, max_seq_len_of, trained_grid
from ..layers.checks import as_size
from ..layers.saved_sizes import saved_size
from ..models.arguments import COORD_AUGMENTATIONS, VitArguments, WindowSize
from ..models.backbone import Backbone
from ..models.swin import windows_per_stage
from .channels import with_channels
from .describe import describe
from .description import Description
from .from_trainer import bare_model
from .from_transformers import describe_live, is_transformers_model
from .inflate import inflate, rope_for_depth, start_depth_frequencies
from .sources import open_for_conversion
from .verify import verify


def convert(
    model: nn.Module | str | os.PathLike[str],
    *,
    rope: str | None = None,
    rel_bias: str | None = None,
    abs_pos: bool | None = None,
    coords: str | None = None,
    window_size: WindowSize | None = None,
    global_attn_indexes: Sequence[int] | None = None,
    pyramid: bool | None = None,
    patch_size: Sequence[int] | None = None,
    in_chans: int | None = None,
    exact: bool = True,
) -> Backbone:
    """Copy a ViT or Swin of timm or transformers, or torchvision's Video Swin, into one of our registered models.

    The copy has the source's weights, dropout rates, preprocessing, labels and licence. It is checked
    against the source on one random input of the size that the preprocessing gives, except for transformers'
    files, which we read without running transformers. The source is left untouched.

    Args:
        model: The source: a model of timm, transformers, torchvision or ours, or the name, Hub id or
            folder of one, which is loaded with its weights and gives a model in eval mode.
        rope: `"mixed"` adds learned frequencies that start at zero, or frees the source's axial ones.
            None keeps what the source has, as for the next six.
        rel_bias: `"table"` adds a bias that starts at zero. `"alibi"` adds the distance bias, which is not exact.
        abs_pos: True adds an absolute embedding that starts at zero.
        coords: The rule of all encodings at other sizes: `"rescaled"` for the same scene in more detail, or
            `"index"` for more scene at the same scale. A new rule counts from the size of the source's preprocessing.
        window_size: Limits a ViT's attention to windows of this many patches, and 0 lifts the limit. An image
            that fits one window gives the source's output, so this is exact if its preprocessing's size fits.
            Changing the window of a Swin or of SAM is never exact.
        global_attn_indexes: The blocks of a ViT that have no windows.
        pyramid: True makes `features_only` give channels-first maps at strides 4, 8, 16 and 32, once it is saved.
        patch_size: (depth, height, width) inflates an image model into one for clips and volumes. With the
            source's own height and width, a still clip that is one patch deep gives the image's output.
            `rope` then defaults to `"mixed"`, which learns the new axis.
        in_chans: More channels follow the source's own and start with no weight. With one channel, a grey photo
            gives the source's output.
        exact: False allows a request that changes the function, such as adding axial RoPE or
            dropping an encoding. The result then needs fine-tuning.

    Raises:
        ValueError: The source uses an option that we lack, or the request cannot be exact.
    """
    live, source = _open(model)
    source_cfg = source.cfg
    if coords and (coords == "index") != (source.args.get("coords") == "index"):
        source = _stored_at_its_input_size(source)
    if in_chans is not None and in_chans != source.args["in_chans"]:
        source = with_channels(source, in_chans)
    inflated_patch = _inflated_patch(source, patch_size)
    is_inflated = inflated_patch is not None
    if inflated_patch is not None:
        source, rope = inflate(source, inflated_patch), rope_for_depth(source, rope)
    requested = {"rope": rope, "rel_bias": rel_bias, "abs_pos": abs_pos}
    changes = {slot: value for slot, value in requested.items() if value not in (None, source.args[slot])}
    layout = {"window_size": window_size, "global_attn_indexes": global_attn_indexes, "pyramid": pyramid}
    layout = {name: value for name, value in layout.items() if value is not None}
    _check_layout(source, layout)
    converted: Backbone = source.create(
        pretrained=False,
        **changes,
        **layout,
        **dict.fromkeys(() if rope in (None, "axial", "mixed") else COORD_AUGMENTATIONS),
        **({"coords": coords} if coords else {}),
        **({} if live is None else get_device_dtype(live)),
    )

    losses = [source.caveat] if source.caveat else []
    losses += [
        f"Going from {slot}={source.args[slot]!r} to {value!r} changes what the model computes"
        for slot, value in changes.items()
        if not is_exact_change(slot, source.args[slot], value)
    ]
    grid = converted.patch_embed.dynamic_feat_size(input_shape(converted)[1:])
    max_seq_len = max_seq_len_of(converted)  # under NaFlex, an image may have as many patches along either side
    widest = (max_seq_len, max_seq_len) if max_seq_len else grid
    axes = slice(int(is_inflated), None)  # any window covers a depth of one
    if _windows(source, {}, widest, axes) != _windows(source, layout, widest, axes):
        asked = " and ".join(f"{name}={value}" for name, value in layout.items() if name != "pyramid")
        losses.append(f"On the source's grid of {widest} patches, {asked} changes what each patch sees")
    if coords and _moves_patches(source, converted, coords):
        losses.append(f"The source runs off its training grid, where coords={coords!r} changes every patch's place")
    if losses and exact:
        repair = "" if source.caveat else " Or use distil, which repairs the weights from unlabelled photos."
        remedy = f"Pass exact=False (--inexact) to accept that, and fine-tune the result.{repair}"
        raise ValueError(f"{'. '.join(losses)}. {remedy}")
    state = _with_new_encodings(source, changes, converted.state_dict())
    state = with_mlp_grids(state, converted.state_dict(), grid)
    check_keys(state, converted.state_dict())
    converted.load_state_dict(state)
    if is_inflated:
        start_depth_frequencies(converted)
    if losses:
        warnings.warn(f"{'. '.join(losses)}. The converted model needs fine-tuning.", stacklevel=2)
    elif live is not None and not next(live.parameters()).is_meta:
        verify(live, converted, source_cfg, is_inflated)
    return converted.train(live is not None and live.training)


def _open(model: nn.Module | str | os.PathLike[str]) -> tuple[nn.Module | None, Description]:
    """The source as a module, unless it is transformers' files, and its description."""
    opened = bare_model(model) if isinstance(model, nn.Module) else open_for_conversion(os.fspath(model))
    if isinstance(opened, Description):
        return None, opened
    return opened, describe_live(opened) if is_transformers_model(opened) else describe(opened)


def _inflated_patch(source: Description, patch_size: Sequence[int] | None) -> tuple[int, ...] | None:
    """The checked `patch_size`, or None if the source keeps its own."""
    own = tuple(source.state[STEM].shape[2:])
    if patch_size is None or (isinstance(patch_size, Sequence) and tuple(patch_size) == own):
        return None
    if len(own) == 3 or not isinstance(patch_size, Sequence) or len(patch_size) != 3:
        raise ValueError(
            f"patch_size inflates an image model, and takes (depth, height, width). This source's patches are {own}; "
            f"to make them {patch_size}, call set_input_size(patch_size=...) on the converted model."
        )
    return as_size("patch_size", patch_size, axes=3)


def _check_layout(source: Description, layout: Args) -> None:
    if source.backbone == "swin" and "global_attn_indexes" in layout:
        raise ValueError("Leave out global_attn_indexes: a Swin has no global blocks.")
    if layout.get("global_attn_indexes") and not (source.args | layout).get("window_size"):
        raise ValueError("Without windows every block is global. Pass window_size too, or no global_attn_indexes.")


def _windows(source: Description, changes: Args, grid: Sequence[int], axes: slice) -> Sequence[Sequence[int] | None]:
    """Along `axes`, the window of each stage or block after these changes; None where it shows the whole grid."""
    args = source.args | changes
    if source.backbone == "swin":
        return [window[axes] for window in windows_per_stage(args["window_size"], len(args["depths"]), len(grid))]
    window = as_size("window_size", args["window_size"], len(grid))[axes] if args.get("window_size") else None
    if window and args.get("window_mode") != "padded" and all(map(operator.le, grid[axes], window)):
        window = None
    return [window if is_windowed else None for is_windowed in VitArguments(**args).windowed_blocks()]


def _stored_at_its_input_size(source: Description) -> Description:
    """Resample the embedding and the tables by the source's own rule. At that size, every rule then leaves them be."""
    stem = source.state[STEM]
    stored = as_size("img_size", source.args["img_size"], stem.ndim - 2)
    size = (*stored[:-2], *source.cfg["input_size"][1:])
    if size == stored:
        return source
    model: Backbone = source.create(pretrained=False, img_size=size, device=stem.device, dtype=stem.dtype)
    check_keys(source.state, model.state_dict())
    model.load_state_dict(source.state)
    return replace(source, args=source.args | {"img_size": size}, state=model.state_dict())


def _moves_patches(source: Description, converted: Backbone, coords: str) -> bool:
    """The two rules agree only on the training grid, which NaFlex leaves with almost every image."""
    rules = {"train_grid": source.args.get("rope_coords", "index"), "pos_embed": "rescaled", "table": "rescaled"}
    for key, saved in source.state.items():
        layer, _, name = key.rpartition(".")
        if name not in rules or rules[name] == "centered" or (source.args.get("coords") or rules[name]) == coords:
            continue
        if max_seq_len_of(converted):
            return True
        if name == "train_grid" and not saved.is_meta and saved_size(saved) != tuple(trained_grid(converted, layer)):
            return True
    return False


def _with_new_encodings(source: Description, changes: dict[str, Any], fresh: State) -> State:
    state = source.state | {key: tensor for key, tensor in fresh.items() if key.endswith(".attn.window")}
    for slot, value in changes.items():
        state = with_encoding(state, fresh, slot, is_exact_change(slot, source.args[slot], value))
    return state
