"""Turn an image model into one for clips and volumes, which gives a still clip, one patch deep, the image's output.

Whatever is stored per place or per offset is repeated along depth, so it starts blind to depth, and can learn it.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch.nn.functional as F
from einops import repeat
from torch import Tensor, nn

from ..formats.format import Args
from ..formats.tensors import STEM
from ..layers.checks import as_size
from ..layers.patch_embed import resample_kernel
from ..layers.rope import MixedRope, axial_frequencies
from ..models.swin import windows_per_stage
from .description import Description

DEPTH = 8  # patches in the nominal size and in a window, as in Video Swin's window and the usual 16-frame ViT
_INFLATABLE = {"rope": ("none", "axial", "mixed"), "rel_bias": ("none", "alibi", "mlp", "table")}


def inflate(source: Description, patch_size: Sequence[int]) -> Description:
    """The same model with a third axis, and with patches of (depth, height, width)."""
    _check_inflatable(source.args)
    depth, *sides = patch_size
    args = source.args | _sizes(source, depth) | {"patch_size": tuple(patch_size)}
    state = {key: _inflated(key, tensor) for key, tensor in source.state.items()}

    kernel = state[STEM]
    if (own := list(kernel.shape[2:])) != sides:
        kernel = resample_kernel(kernel, tuple(sides))
        source = source.with_caveat(
            f"patch_size={tuple(patch_size)} resamples the source's stem, which {(depth, *own)} would keep"
        )
    state[STEM] = repeat(kernel / depth, "dim c h w -> dim c d h w", d=depth)  # it averages a patch's frames
    return replace(source, args=args, state=state)


def rope_for_depth(source: Description, requested: str | None) -> str:
    """Mixed RoPE can hold an image model's frequencies, or none, and learn those of depth."""
    if requested == source.args["rope"] == "axial":
        raise ValueError(
            "On three axes, axial RoPE divides its channel pairs anew, which loses the source's frequencies. "
            "Leave out rope, and they become the start of mixed RoPE."
        )
    return requested or "mixed"


def start_depth_frequencies(model: nn.Module) -> None:
    """Give mixed RoPE the depth frequencies of axial RoPE. On a clip one patch deep, they turn nothing.

    From zero they would hardly train: a model that is blind to the order of frames sits on a plateau.
    """
    for rope in model.modules():
        if isinstance(rope, MixedRope):
            rope.freqs.detach()[-1].copy_(axial_frequencies(rope.head_dim, rope.theta, rope.axes, num_axes=3)[-1])


def _check_inflatable(args: Args) -> None:
    if args["rel_bias"] == "decomposed" or args.get("neck_chans") or args.get("window_mode") == "padded":
        raise ValueError(
            "SAM's bias, neck and padded windows have two axes only, so this model cannot be inflated. "
            "Run it on each frame, or inflate another model."
        )
    for slot, ours in _INFLATABLE.items():
        if args[slot] not in ours:
            raise ValueError(
                f"{slot}={args[slot]!r} is a registered encoding, which convert cannot give a third axis. "
                f'First replace it with convert(model, {slot}="{ours[-1]}", exact=False).'
            )


def _inflated(key: str, tensor: Tensor) -> Tensor:
    if key == "pos_embed":
        return repeat(tensor, "1 places dim -> 1 (d places) dim", d=DEPTH)
    if key.endswith(".rel_bias.table"):
        return repeat(tensor, "heads dy dx -> heads dz dy dx", dz=2 * DEPTH - 1)
    if key.endswith(".rel_bias.mlp.fc1.weight"):  # (hidden, axes), depth first
        return F.pad(tensor, (1, 0))
    if key.endswith(".rope.freqs"):  # (axes, heads or 1, pairs), depth last
        return F.pad(tensor, (0, 0, 0, 0, 0, 1))
    if key.endswith(("_grid", ".attn.window")):
        return F.pad(tensor, (1, 0), value=DEPTH)
    return tensor


def _sizes(source: Description, patch_depth: int) -> Args:
    args = source.args
    sizes: Args = {"img_size": (DEPTH * patch_depth, *as_size("img_size", args["img_size"]))}
    if source.backbone == "swin":
        sizes["window_size"] = [
            (DEPTH, *window) for window in windows_per_stage(args["window_size"], len(args["depths"]))
        ]
    elif args.get("window_size"):
        sizes["window_size"] = (DEPTH, *as_size("window_size", args["window_size"]))
    if counted_in := args.get("pretrained_window_sizes"):
        sizes["pretrained_window_sizes"] = [size and (DEPTH, *as_size("window_size", size)) for size in counted_in]
    return sizes
