"""ViTs under timm's key names: BEiT, DeiT III and the RoPE ViTs, as timm or their authors save them.

These files record neither their grid nor, for axial RoPE, their frequencies. Ours do, so both are added.
"""

import re

import torch
from einops import rearrange
from torch import Tensor

from ..layers.checks import as_size
from ..layers.rope import axial_frequencies
from ..layers.saved_sizes import size_buffer
from .format import Format, Size, State, Target
from .tensors import DERIVED, TABLE, grid_of_table, grid_of_tokens, pack_projections, unflatten_table

_KEYS = {r"\.gamma_(\d)$": r".ls\1.gamma"}
_PREFIX_TOKENS = ("cls_token", "reg_token")


def plain_vit(state: State, target: Target) -> State:
    """Pack the projections, and lay out the bias tables and the absolute embedding."""
    grid = _stored_grid(state, target)
    pack_projections(state)
    for key in list(state):
        attn, _, name = key.rpartition(".")
        if name == TABLE:
            rows = state.pop(key)
            state[f"{attn}.rel_bias.table"] = unflatten_table(rows[:-3], grid)
            state[f"{attn}.rel_bias.prefix"] = rows[-3:].t()
    if "pos_embed" in state:
        _fold_prefix_embedding(state, grid)
    return {key: tensor for key, tensor in state.items() if not re.search(DERIVED, key)}


def rope_vit(state: State, target: Target) -> State:
    """The same, with each block's frequencies: the file's learned ones, or the axial ones of the arguments."""
    args, grid = target.args, _stored_grid(state, target)
    state = plain_vit(state, target)
    layers = [key.removesuffix(".qkv.weight") for key in state if key.endswith(".qkv.weight")]
    learned = state.pop("freqs", None)
    if learned is None and "rope.freqs" in state:  # timm stores them in the order of its axes; the authors, x first
        learned = state.pop("rope.freqs").flip(0) if args["rope_axes"] == "yx" else state.pop("rope.freqs")
    if learned is not None:
        per_block = rearrange(learned.flatten(2), "xy block (h pair) -> block xy h pair", h=args["num_heads"])
        state |= {f"blocks.{i}.attn.rope.freqs": freqs for i, freqs in enumerate(per_block)}
    elif args["rope"] == "axial":
        freqs = axial_frequencies(args["embed_dim"] // args["num_heads"], args["rope_theta"], args["rope_axes"])
        state |= {f"{attn}.rope.freqs": freqs for attn in layers}
    else:
        return state
    return state | {f"{attn}.rope.train_grid": size_buffer(grid) for attn in layers}


def interleave_halves(state: State, head_dim: int) -> None:
    """Reorder the channels of q and k from pairs (i, i + head_dim / 2) to adjacent pairs."""

    def interleave(rows: Tensor) -> Tensor:
        return rearrange(rows, "(head two pair) ... -> (head pair two) ...", two=2, pair=head_dim // 2)

    for key in [key for key in state if key.startswith("blocks.")]:
        if ".qkv." in key:
            q, k, v = state[key].chunk(3)
            state[key] = torch.cat((interleave(q), interleave(k), v))
        elif ".q_norm." in key or ".k_norm." in key:
            state[key] = interleave(state[key])


def _stored_grid(state: State, target: Target) -> Size:
    """The grid that the tensors were made for: what their sizes show, or else that of the trained size."""
    patch = as_size("patch_size", target.args["patch_size"])
    kernel = state["patch_embed.proj.weight"].shape[2:] if "patch_embed.proj.weight" in state else patch
    height, width = as_size("img_size", target.args["img_size"])
    trained = target.trained_size[0] // kernel[0], target.trained_size[1] // kernel[1]
    floor, ceiling = (height // patch[0], width // patch[1]), (-(-height // patch[0]), -(-width // patch[1]))
    candidates = [trained, ceiling if target.args["dynamic_img_pad"] else floor]
    if f"blocks.0.attn.{TABLE}" in state:
        return grid_of_table(len(state[f"blocks.0.attn.{TABLE}"]) - 3, candidates)
    if "pos_embed" in state:
        tokens = state["pos_embed"].shape[1]
        prefix = [state[name].shape[1] for name in _PREFIX_TOKENS if name in state]
        return grid_of_tokens([tokens, tokens - sum(prefix[:1]), tokens - sum(prefix)], candidates)
    if "freqs_t_x" in state:
        return grid_of_tokens([len(state["freqs_t_x"])], candidates)
    return trained


def _fold_prefix_embedding(state: State, grid: Size) -> None:
    """A learned token plus a learned embedding is a learned token, so ours embeds the patches only."""
    extra = state["pos_embed"].shape[1] - grid[0] * grid[1]
    prefix, state["pos_embed"] = state["pos_embed"][:, :extra], state["pos_embed"][:, extra:]
    state["pos_embed_grid"] = size_buffer(grid)
    for name in _PREFIX_TOKENS:
        if prefix.shape[1] and name in state:
            count = state[name].shape[1]
            state[name], prefix = state[name] + prefix[:, :count], prefix[:, count:]


NAVER_MIXED = Format("NAVER's RoPE ViT", "vit", "freqs", rope_vit, _KEYS)
TIMM_MIXED = Format("timm's mixed RoPE ViT", "vit", r"rope\.freqs", rope_vit, _KEYS, conventions=("rope_axes",))
BEIT = Format("BEiT", "vit", rf"blocks\.0\.attn\.({TABLE}|q_bias)", plain_vit, _KEYS)
# Axial RoPE has no weights, so a ViT with any theta, and DeiT III with no RoPE at all, have the same keys.
AXIAL_OR_NONE = Format(
    "DeiT III or an axial RoPE ViT", "vit", r"blocks\.0\.gamma_1", rope_vit, _KEYS, ("rope_theta", "rope_axes")
)
_META_KEYS = {"^register_tokens$": "reg_token", r"\.w12\.": ".fc1.", r"\.w3\.": ".fc2."}
_META_KEYS |= {r"^blocks\.\d+\.(?=\d+\.)": "blocks."}  # DINOv2's trainer groups its blocks in chunks
PLAIN = Format("timm's ViT or Meta's DINOv2", "vit", "pos_embed", plain_vit, _META_KEYS)
