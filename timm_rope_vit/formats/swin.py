"""Swin and SwinV2 as timm saves them, and as Microsoft's and NAVER's own code does."""

import re

import torch.nn.functional as F

from ..layers.checks import as_size
from ..layers.saved_sizes import size_buffer
from .format import Args, Format, Size, State, Target
from .tensors import DERIVED, TABLE, grid_of_table, grid_of_tokens, pack_projections, unflatten_table


def swin(state: State, target: Target) -> State:
    """Lay out the tables and frequencies, and record the window that each layer was trained with."""
    if "layers.0.downsample.reduction.weight" in state:  # the original merges after a stage, and we before the next
        state = {
            re.sub(r"^layers\.(\d+)(?=\.downsample)", lambda match: f"layers.{int(match[1]) + 1}", key): tensor
            for key, tensor in state.items()
        }
    pack_projections(state)
    img_size, patch_size = (as_size(name, target.args[name]) for name in ("img_size", "patch_size"))
    grid = -(-img_size[0] // patch_size[0]), -(-img_size[1] // patch_size[1])
    for stage, (depth, window) in enumerate(zip(target.args["depths"], target.args["window_size"], strict=True)):
        fitted = min(-(-grid[0] // 2**stage), window[0]), min(-(-grid[1] // 2**stage), window[1])
        for block in range(depth):
            _window_layer(state, f"layers.{stage}.blocks.{block}.attn", window, fitted, target.args["rope"] == "axial")
    if "pos_embed" in state:
        kernel = state["patch_embed.proj.weight"].shape[2:]
        trained = target.trained_size[0] // kernel[0], target.trained_size[1] // kernel[1]
        state["pos_embed_grid"] = size_buffer(grid_of_tokens([state["pos_embed"].shape[1]], [trained, grid]))
    return {key: tensor for key, tensor in state.items() if not re.search(DERIVED, key)}


def _window_layer(state: State, attn: str, window: Size, fitted: Size, is_axial: bool) -> None:
    """Rewrite one layer. `fitted` is what timm shrinks `window` to on this layer's map."""
    rows, freqs = state.pop(f"{attn}.{TABLE}", None), state.pop(f"{attn}.rope_freqs", None)
    stored = window
    if rows is not None:
        stored = grid_of_table(len(rows), [window, fitted])
    elif f"{attn}.rope_t_x" in state:
        stored = grid_of_tokens([len(state[f"{attn}.rope_t_x"])], [window, fitted])
    trained = window if stored == fitted else stored

    state[f"{attn}.window"] = size_buffer(trained)
    if rows is not None:  # widening a shrunken table keeps the bias of every offset on that map
        down, across = trained[0] - stored[0], trained[1] - stored[1]
        table = unflatten_table(rows, stored)
        padding = (across, across, down, down)
        state[f"{attn}.rel_bias.table"] = F.pad(table, padding, mode="replicate") if any(padding) else table
    if freqs is not None:
        is_repeated = is_axial and freqs.allclose(freqs[:, :1], atol=1e-6)  # NAVER stores the fixed ones per head
        state[f"{attn}.rope.freqs"] = freqs[:, :1] if is_repeated else freqs
        state[f"{attn}.rope.train_grid"] = size_buffer(trained)


def swinv2(state: State, target: Target) -> State:
    return {key: tensor.flatten(1) if "logit_scale" in key else tensor for key, tensor in swin(state, target).items()}


_KEYS = {r"^head\.(?=weight|bias)": "head.fc.", "^absolute_pos_embed": "pos_embed"}
V2_ARGS: Args = {"rel_bias": "mlp", "cosine_attn": True, "post_norm": True}
V2_KEYS = {
    r"\.(cpb|rpe)_mlp\.0": ".rel_bias.mlp.fc1",  # SimMIM's files have the second name
    r"\.(cpb|rpe)_mlp\.2": ".rel_bias.mlp.fc2",
    "logit_scale": r"cosine.\g<0>",
}
V2_CONVENTIONS = ("window_size", "pretrained_window_sizes")  # an MLP has one shape for every window

SWIN = Format("Swin", "swin", rf"layers\.0\.blocks\.0\.attn\.({TABLE}|rope_freqs)", swin, _KEYS)
SWINV2 = Format("SwinV2", "swin", r"layers\.0\.blocks\.0\.attn\.logit_scale", swinv2, _KEYS | V2_KEYS, V2_CONVENTIONS)
