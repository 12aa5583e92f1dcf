"""Read a timm model, or one of ours, as our arguments and our state dict, or name the option that we lack.

Everything is read from the modules, not from the model's name, so it works on the meta device and
on models built with any arguments.
"""

from typing import Any

import timm.layers as layers
from timm.models import beit, eva, swin_transformer, vision_transformer
from torch import nn

from ..formats.format import Args, State, Target, require
from ..formats.swin import SWIN
from ..formats.tensors import divides, mlp_ratio
from ..formats.vit import TIMM_MIXED, interleave_halves
from ..models.backbone import Backbone
from ..own_format import size_buffer
from .description import Description
from .folder import model_arguments

_ACTIVATIONS = {"GELU": "gelu", "GELUTanh": "gelu_tanh", "QuickGELU": "quick_gelu", "SiLU": "silu", "ReLU": "relu"}
_NORMS = {nn.LayerNorm: "layernorm", layers.LayerNorm: "layernorm", layers.RmsNorm: "rmsnorm"}
_CARRIED = (
    *("input_size", "test_input_size", "interpolation", "crop_pct", "test_crop_pct", "crop_mode", "mean", "std"),
    *("license", "origin_url", "paper_name", "paper_ids"),
)
_OF_THE_HEAD = ("label_names", "label_descriptions", "notes")  # the notes hold its task


def describe(model: Any) -> Description:
    if isinstance(model, Backbone):
        args = model_arguments(model) | drop_rates(model)
        return Description("swin" if "depths" in args else "vit", args, dict(model.state_dict()), _carried_cfg(model))
    if type(model) is swin_transformer.SwinTransformer:
        return _swin(model)
    require(not hasattr(model, "dist_token"), "a distillation token")
    if type(model) in (vision_transformer.VisionTransformer, beit.Beit, eva.Eva):
        return _vit(model)
    raise ValueError(
        f"Cannot convert a {type(model).__name__}. convert takes timm's VisionTransformer, Beit, Eva and "
        "SwinTransformer (v1) and transformers' models, whole and unwrapped, or a name, Hub id or folder."
    )


def drop_rates(model: Any) -> dict[str, float]:
    """The rates of dropout and drop path. The last block has the full drop-path rate."""
    is_swin = hasattr(model, "layers")
    last = (model.layers[-1] if is_swin else model).blocks[-1]
    modules = {
        "drop_rate": model.head.drop if is_swin else model.head_drop,
        "proj_drop_rate": last.attn.proj_drop,
        "attn_drop_rate": last.attn.attn_drop,
    }
    rates = {name: float(getattr(module, "p", 0)) for name, module in modules.items()}
    rates["drop_path_rate"] = float(getattr(last.drop_path1, "drop_prob", 0))
    if not is_swin:
        rates["pos_drop_rate"] = float(model.pos_drop.p)
        rates["patch_drop_rate"] = float(getattr(getattr(model, "patch_drop", None), "prob", 0))
    return rates


def _carried_cfg(model: Any) -> dict[str, Any]:
    source = getattr(model, "pretrained_cfg", {})
    carried = _CARRIED + _OF_THE_HEAD * (source.get("num_classes") == model.num_classes)
    cfg = {key: source[key] for key in carried if key in source}
    stem = model.patch_embed
    # timm's config keeps the size of the published weights when a model is built for another.
    size = tuple(cfg["input_size"][1:]) if isinstance(model, Backbone) else tuple(stem.img_size)
    if size != tuple(cfg.get("input_size", ())[1:]):
        cfg.pop("test_input_size", None)
    return cfg | {"input_size": (stem.proj.in_channels, *size)}


def _only(values: set[Any], what: str) -> Any:
    require(len(values) == 1, f"{what} that differs between layers")
    return next(iter(values))


def _shared_args(model: Any, blocks: list[Any]) -> dict[str, Any]:
    stem = model.patch_embed
    require(type(stem) is layers.PatchEmbed, f"the stem {type(stem).__name__}")
    norms = [module for module in model.modules() if "Norm" in type(module).__name__]
    for norm in norms:
        require(type(norm) in _NORMS, f"the norm {type(norm).__name__}")
    dim, mlp = blocks[0].norm1.weight.shape[0], blocks[0].mlp
    require(type(mlp) in (layers.Mlp, layers.GluMlp, layers.SwiGLU), f"the MLP {type(mlp).__name__}")
    return drop_rates(model) | {
        "img_size": stem.img_size,
        "patch_size": stem.patch_size,
        "in_chans": stem.proj.in_channels,
        "num_classes": model.num_classes,
        "embed_dim": dim,
        "mlp_ratio": mlp_ratio(mlp.fc2.in_features, dim),
        "norm_eps": _only({norm.eps for norm in norms}, "a norm's eps"),
        "rope": "none",
    }


def _activation(module: nn.Module) -> str:
    name = type(module).__name__
    require(name in _ACTIVATIONS, f"the activation {name}")
    return "gelu_tanh" if getattr(module, "approximate", None) == "tanh" else _ACTIVATIONS[name]


def _vit(model: Any) -> Description:
    blocks = list(model.blocks)
    for block in blocks:
        require(type(block) in (vision_transformer.Block, beit.Block, eva.EvaBlock), f"{type(block).__name__} blocks")
        known = (layers.Attention, layers.AttentionRope, beit.Attention, eva.EvaAttention)
        require(type(block.attn) in known, f"the attention {type(block.attn).__name__}")
        require(getattr(block.attn, "gate", None) is None, "gated attention")
        require(getattr(block.attn, "num_kv_heads", None) in (None, block.attn.num_heads), "grouped-query attention")
    args = _shared_args(model, blocks)
    stem, mlp, heads = model.patch_embed, blocks[0].mlp, blocks[0].attn.num_heads
    pool = getattr(model, "attn_pool", None)
    require(blocks[0].attn.proj.in_features == args["embed_dim"], "attn_head_dim")
    require(isinstance(stem.norm, nn.Identity), "embed_norm_layer")
    require(getattr(model, "rel_pos_bias", None) is None, "a bias table shared between blocks")
    require(pool is None or type(pool) is layers.AttentionPoolLatent, f"global_pool={model.global_pool!r}")
    require(pool is None or pool.num_heads == heads, "attn_pool_num_heads")
    is_gated = type(mlp) is not layers.Mlp
    is_swiglu = _activation(mlp.act) == "silu" and not getattr(mlp, "gate_last", False)
    require(not is_gated or is_swiglu, "a gated MLP other than SwiGLU")

    has_rope = getattr(model, "rope", None) is not None
    args |= _rope_args(model) if has_rope else {}
    args |= {"num_heads": heads, "dynamic_img_pad": divides(stem.patch_size, stem.img_size) or stem.dynamic_img_pad}
    # With the arguments known, the format of timm's RoPE ViTs covers its other ViTs too.
    state = TIMM_MIXED.translate(model.state_dict(), Target(args, stem.img_size))
    if has_rope:
        _finish_rope(model, state, args)
    require(("blocks.0.ls1.gamma" in state) == ("blocks.0.ls2.gamma" in state), "attn_only_layer_scale")
    require(not {"norm.weight", "fc_norm.weight"} <= set(state), "a norm both before and after pooling")
    args |= {
        "global_pool": model.global_pool,
        "depth": len(blocks),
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
        "norm_layer": _NORMS[type(blocks[0].norm1)],
        "act_layer": _activation(mlp.act if pool is None else pool.mlp.act),
    }
    return Description("vit", args, state, _carried_cfg(model))


def _rope_args(model: Any) -> Args:
    rope, kind = model.rope, type(model.rope)
    known = (layers.RotaryEmbeddingCat, layers.RotaryEmbeddingMixed, layers.RotaryEmbeddingDinoV3)
    require(kind in known, f"the encoding {kind.__name__}")
    require(not getattr(rope, "grid_offset", 0), "rope_grid_offset")
    require(getattr(rope, "normalize_coords", "separate") == "separate", "normalize_coords")
    require(getattr(rope, "min_period", None) is None, "RoPE by min_period and max_period")
    is_rescaled = getattr(rope, "ref_feat_shape", None)
    return {
        "rope": "mixed" if kind is layers.RotaryEmbeddingMixed else "axial",
        "rope_theta": float(rope.temperature),
        "rope_axes": "xy" if rope.grid_indexing == "xy" else "yx",
        "rope_coords": "centered" if kind is layers.RotaryEmbeddingDinoV3 else "rescaled" if is_rescaled else "index",
    }


def _finish_rope(model: Any, state: State, args: Args) -> None:
    """Apply what the modules show and a file would not: the reference grid, and the layout of the pairs."""
    for key in [key for key in state if key.endswith("train_grid")]:
        if args["rope_coords"] == "centered":
            del state[key]
        elif args["rope_coords"] == "rescaled":
            state[key] = size_buffer(model.rope.ref_feat_shape)
    if _only({block.attn.rotate_half for block in model.blocks}, "a layout of RoPE's pairs"):
        interleave_halves(state, args["embed_dim"] // args["num_heads"])


def _swin(model: Any) -> Description:
    stages = [list(stage.blocks) for stage in model.layers]
    blocks = [block for stage in stages for block in stage]
    args = _shared_args(model, stages[0])
    require(not any(block.always_partition for block in blocks), "always_partition")
    require(stages[0][0].attn.proj.in_features == args["embed_dim"], "head_dim")
    args |= {
        "global_pool": model.head.global_pool.pool_type,
        "depths": [len(stage) for stage in stages],
        "num_heads": [stage[0].attn.num_heads for stage in stages],
        "window_size": [tuple(stage[0].window_size) for stage in stages],
        "rel_bias": "table",
        "abs_pos": False,
        "qkv_bias": blocks[0].attn.qkv.bias is not None,
    }
    sides = [pair for block in blocks for pair in zip(block.input_resolution, block.window_size, strict=True)]
    sides += zip(args["img_size"], args["patch_size"], strict=True)
    caveat = None
    if any(side % unit for side, unit in sides):
        caveat = "At this img_size timm's Swin attends to its padding and across opposite edges, which ours masks"
    state = SWIN.translate(model.state_dict(), Target(args, args["img_size"]))
    return Description("swin", args, state, _carried_cfg(model), caveat)
