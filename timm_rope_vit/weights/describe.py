"""Read a timm model as our arguments and our state dict, or name the option that we lack.

Everything is read from the modules, not from the model's name, so it works on the meta device and
on models built with any arguments.
"""

import math
from dataclasses import dataclass
from typing import Any

import timm.layers as layers
import torch
from einops import rearrange
from timm.models import beit, eva, swin_transformer, vision_transformer
from torch import nn

from ..layers.rope import axial_frequencies
from ..models.backbone import Backbone
from ..models.layouts import State, rename_swin, rename_vit, size_buffer
from .folder import model_arguments

_ACTIVATIONS = {"GELU": "gelu", "GELUTanh": "gelu_tanh", "QuickGELU": "quick_gelu", "SiLU": "silu", "ReLU": "relu"}
_NORMS = {nn.LayerNorm: "layernorm", layers.LayerNorm: "layernorm", layers.RmsNorm: "rmsnorm"}


@dataclass
class Description:
    backbone: str  # "vit" or "swin"
    args: dict[str, Any]
    state: State
    caveat: str | None = None  # why no model of ours computes the same function


def describe(model: Any) -> Description:
    if isinstance(model, Backbone):
        args = model_arguments(model)
        return Description("swin" if "depths" in args else "vit", args, dict(model.state_dict()))
    if type(model) is swin_transformer.SwinTransformer:
        return _swin(model)
    _require(not hasattr(model, "dist_token"), "a distillation token")
    if type(model) in (vision_transformer.VisionTransformer, beit.Beit, eva.Eva):
        return _vit(model)
    raise ValueError(
        f"Cannot convert a {type(model).__name__}. convert takes timm's VisionTransformer, Beit, Eva and "
        "SwinTransformer (v1), whole and unwrapped."
    )


def _require(supported: bool, option: str) -> None:
    if not supported:
        raise ValueError(f"Cannot convert this model: timm_rope_vit has no option for {option}.")


def _only(values: set[Any], what: str) -> Any:
    _require(len(values) == 1, f"{what} that differs between layers")
    return next(iter(values))


def _shared_args(model: Any, blocks: list[Any]) -> dict[str, Any]:
    stem = model.patch_embed
    _require(type(stem) is layers.PatchEmbed, f"the stem {type(stem).__name__}")
    norms = [module for module in model.modules() if "Norm" in type(module).__name__]
    for norm in norms:
        _require(type(norm) in _NORMS, f"the norm {type(norm).__name__}")
    dim, mlp = blocks[0].norm1.weight.shape[0], blocks[0].mlp
    _require(type(mlp) in (layers.Mlp, layers.GluMlp, layers.SwiGLU), f"the MLP {type(mlp).__name__}")
    hidden = mlp.fc2.in_features
    return {
        "img_size": stem.img_size,
        "patch_size": stem.patch_size,
        "in_chans": stem.proj.in_channels,
        "num_classes": model.num_classes,
        "embed_dim": dim,
        "mlp_ratio": hidden / dim if int(dim * (hidden / dim)) == hidden else math.nextafter(hidden / dim, math.inf),
        "norm_eps": _only({norm.eps for norm in norms}, "a norm's eps"),
        "rope": "none",
    }


def _activation(module: nn.Module) -> str:
    name = type(module).__name__
    _require(name in _ACTIVATIONS, f"the activation {name}")
    return "gelu_tanh" if getattr(module, "approximate", None) == "tanh" else _ACTIVATIONS[name]


def _vit(model: Any) -> Description:
    blocks = list(model.blocks)
    for block in blocks:
        _require(type(block) in (vision_transformer.Block, beit.Block, eva.EvaBlock), f"{type(block).__name__} blocks")
        known = (layers.Attention, layers.AttentionRope, beit.Attention, eva.EvaAttention)
        _require(type(block.attn) in known, f"the attention {type(block.attn).__name__}")
        _require(getattr(block.attn, "gate", None) is None, "gated attention")
        _require(getattr(block.attn, "num_kv_heads", None) in (None, block.attn.num_heads), "grouped-query attention")
    args = _shared_args(model, blocks)
    stem, mlp, heads = model.patch_embed, blocks[0].mlp, blocks[0].attn.num_heads
    pool = getattr(model, "attn_pool", None)
    _require(blocks[0].attn.proj.in_features == args["embed_dim"], "attn_head_dim")
    _require(isinstance(stem.norm, nn.Identity), "embed_norm_layer")
    _require(getattr(model, "rel_pos_bias", None) is None, "a bias table shared between blocks")
    _require(pool is None or type(pool) is layers.AttentionPoolLatent, f"global_pool={model.global_pool!r}")
    _require(pool is None or pool.num_heads == heads, "attn_pool_num_heads")
    is_gated = type(mlp) is not layers.Mlp
    is_swiglu = _activation(mlp.act) == "silu" and not getattr(mlp, "gate_last", False)
    _require(not is_gated or is_swiglu, "a gated MLP other than SwiGLU")

    state = rename_vit(_pack_projections(dict(model.state_dict())), stem.grid_size, heads)
    _require(("blocks.0.ls1.gamma" in state) == ("blocks.0.ls2.gamma" in state), "attn_only_layer_scale")
    _require(not {"norm.weight", "fc_norm.weight"} <= set(state), "a norm both before and after pooling")
    _fold_prefix_embedding(state, stem.grid_size)
    divides = all(side % patch == 0 for side, patch in zip(stem.img_size, stem.patch_size, strict=True))
    args |= {
        "global_pool": model.global_pool,
        "depth": len(blocks),
        "num_heads": heads,
        "rel_bias": "table" if "blocks.0.attn.rel_bias.table" in state else "none",
        "abs_pos": "pos_embed" in state,
        "qkv_bias": "blocks.0.attn.qkv.bias" in state,
        "qk_norm": "blocks.0.attn.q_norm.weight" in state,
        "proj_bias": "blocks.0.attn.proj.bias" in state,
        "scale_attn_norm": "blocks.0.attn.norm.weight" in state,
        "scale_mlp_norm": "blocks.0.mlp.norm.weight" in state,
        "swiglu_mlp": is_gated,
        "init_values": 1e-5 if "blocks.0.ls1.gamma" in state else 0,
        "class_token": "cls_token" in state,
        "reg_tokens": state["reg_token"].shape[1] if "reg_token" in state else 0,
        "pre_norm": "norm_pre.weight" in state,
        "final_norm": "norm.weight" in state or "fc_norm.weight" in state,
        "fc_norm": "fc_norm.weight" in state,
        # Eva's attention pooling always sees the prefix tokens.
        "pool_include_prefix": getattr(model, "pool_include_prefix", pool is not None),
        "dynamic_img_pad": divides or stem.dynamic_img_pad,
        "norm_layer": _NORMS[type(blocks[0].norm1)],
        "act_layer": _activation(mlp.act if pool is None else pool.mlp.act),
    }
    if getattr(model, "rope", None) is not None:
        args |= _rope(model, state, args["embed_dim"] // heads)
    return Description("vit", args, state)


def _pack_projections(state: State) -> State:
    """Fuse separate q, k and v projections, and a SwiGLU's two input layers."""
    groups = {"qkv": ("q_proj", "k_proj", "v_proj"), "fc1": ("fc1_g", "fc1_x")}
    for key in list(state):
        for packed, parts in groups.items():
            if f".{parts[0]}." in key:
                first = state[key]
                tensors = [state.pop(key.replace(parts[0], part), torch.zeros_like(first)) for part in parts]
                state[key.replace(parts[0], packed)] = torch.cat(tensors)
    return state


def _fold_prefix_embedding(state: State, grid: tuple[int, int]) -> None:
    """A learned token plus a learned embedding is a learned token, so ours embeds the patches only."""
    if "pos_embed" not in state:
        return
    extra = state["pos_embed"].shape[1] - grid[0] * grid[1]
    prefix, state["pos_embed"] = state["pos_embed"][:, :extra], state["pos_embed"][:, extra:]
    state["pos_embed_grid"] = size_buffer(grid)
    for name in ("cls_token", "reg_token"):
        if extra and name in state:
            count = state[name].shape[1]
            state[name], prefix = state[name] + prefix[:, :count], prefix[:, count:]


def _rope(model: Any, state: State, head_dim: int) -> dict[str, Any]:
    """Add each block's frequencies to `state`, and return the arguments that go with them."""
    rope, kind = model.rope, type(model.rope)
    known = (layers.RotaryEmbeddingCat, layers.RotaryEmbeddingMixed, layers.RotaryEmbeddingDinoV3)
    _require(kind in known, f"the encoding {kind.__name__}")
    _require(not getattr(rope, "grid_offset", 0), "rope_grid_offset")
    _require(getattr(rope, "normalize_coords", "separate") == "separate", "normalize_coords")
    _require(getattr(rope, "min_period", None) is None, "RoPE by min_period and max_period")
    axes = "xy" if rope.grid_indexing == "xy" else "yx"
    reference_grid = getattr(rope, "ref_feat_shape", None)
    coords = "centered" if kind is layers.RotaryEmbeddingDinoV3 else "rescaled" if reference_grid else "index"
    is_mixed = kind is layers.RotaryEmbeddingMixed

    for i, block in enumerate(model.blocks):
        attn = f"blocks.{i}.attn"
        if not is_mixed:
            state[f"{attn}.rope.freqs"] = axial_frequencies(head_dim, rope.temperature, axes)
        elif axes == "yx":
            state[f"{attn}.rope.freqs"] = state[f"{attn}.rope.freqs"].flip(0)
        if coords != "centered":
            state[f"{attn}.rope.train_grid"] = size_buffer(reference_grid or model.patch_embed.grid_size)
        if block.attn.rotate_half:
            _interleave_halves(state, attn, head_dim)
    name = "mixed" if is_mixed else "axial"
    return {"rope": name, "rope_theta": float(rope.temperature), "rope_axes": axes, "rope_coords": coords}


def _interleave_halves(state: State, attn: str, head_dim: int) -> None:
    """Reorder the channels of q and k from pairs (i, i + head_dim / 2) to adjacent pairs."""

    def interleave(rows: torch.Tensor) -> torch.Tensor:
        return rearrange(rows, "(head two pair) ... -> (head pair two) ...", two=2, pair=head_dim // 2)

    for key in [key for key in state if key.startswith(f"{attn}.")]:
        if ".qkv." in key:
            q, k, v = state[key].chunk(3)
            state[key] = torch.cat((interleave(q), interleave(k), v))
        elif ".q_norm." in key or ".k_norm." in key:
            state[key] = interleave(state[key])


def _swin(model: Any) -> Description:
    stages = [list(stage.blocks) for stage in model.layers]
    blocks = {f"layers.{i}.blocks.{j}.attn": block for i, stage in enumerate(stages) for j, block in enumerate(stage)}
    args = _shared_args(model, stages[0])
    _require(not any(block.always_partition for block in blocks.values()), "always_partition")
    _require(stages[0][0].attn.proj.in_features == args["embed_dim"], "head_dim")
    state = rename_swin(dict(model.state_dict()), {name: tuple(block.window_size) for name, block in blocks.items()})
    args |= {
        "global_pool": model.head.global_pool.pool_type,
        "depths": [len(stage) for stage in stages],
        "num_heads": [stage[0].attn.num_heads for stage in stages],
        "window_size": [tuple(stage[0].window_size) for stage in stages],
        "rel_bias": "table",
        "abs_pos": False,
        "qkv_bias": "layers.0.blocks.0.attn.qkv.bias" in state,
    }
    sides = [pair for block in blocks.values() for pair in zip(block.input_resolution, block.window_size, strict=True)]
    sides += zip(args["img_size"], args["patch_size"], strict=True)
    caveat = None
    if any(side % unit for side, unit in sides):
        caveat = "At this img_size timm's Swin attends to its padding and across opposite edges, which ours masks"
    return Description("swin", args, state, caveat)
