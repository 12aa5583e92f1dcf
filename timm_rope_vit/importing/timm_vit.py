"""Read timm's ViTs: the plain one, BEiT, EVA, the RelPos ViT and SAM's encoder."""

from typing import Any

import timm.layers as layers
from timm.models import beit, eva, vision_transformer
from timm.models import vision_transformer_relpos as relpos
from timm.models import vision_transformer_sam as sam
from torch import nn

from ..formats.format import Args, State, Target, require
from ..formats.sam import SAM, SAM_ARGS
from ..formats.tensors import TABLE, divides, unflatten_table
from ..formats.vit import TIMM_MIXED, interleave_halves
from ..layers.saved_sizes import size_buffer
from ..models.arguments import COORD_AUGMENTATIONS
from .description import Description
from .timm_parts import NORMS, activation, carried_cfg, only, shared_args

VITS = (
    vision_transformer.VisionTransformer,
    beit.Beit,
    eva.Eva,
    relpos.VisionTransformerRelPos,
    sam.VisionTransformerSAM,
)
_BLOCKS = (vision_transformer.Block, beit.Block, eva.EvaBlock, relpos.RelPosBlock, relpos.ResPostRelPosBlock, sam.Block)
_ATTENTIONS = (
    layers.Attention,
    layers.AttentionRope,
    beit.Attention,
    eva.EvaAttention,
    relpos.RelPosAttention,
    sam.Attention,
)


def describe_vit(model: Any) -> Description:
    blocks = list(model.blocks)
    for block in blocks:
        require(type(block) in _BLOCKS, f"{type(block).__name__} blocks")
        require(type(block.attn) in _ATTENTIONS, f"the attention {type(block.attn).__name__}")
        require(getattr(block.attn, "gate", None) is None, "gated attention")
        require(getattr(block.attn, "num_kv_heads", None) in (None, block.attn.num_heads), "grouped-query attention")
    is_sam = type(model) is sam.VisionTransformerSAM
    own_args = _sam_args(model) if is_sam else {}
    args = shared_args(model, blocks)
    stem, mlp, heads = model.patch_embed, blocks[0].mlp, blocks[0].attn.num_heads
    pool = getattr(model, "attn_pool", None)
    require(blocks[0].attn.proj.in_features == args["embed_dim"], "attn_head_dim")
    require(isinstance(stem.norm, nn.Identity), "embed_norm_layer")
    require(getattr(model, "rel_pos_bias", None) is None, "a bias table shared between blocks")
    require(pool is None or type(pool) is layers.AttentionPoolLatent, f"global_pool={model.global_pool!r}")
    require(pool is None or pool.num_heads == heads, "attn_pool_num_heads")
    is_gated = type(mlp) is not layers.Mlp
    is_swiglu = activation(mlp.act) == "silu" and not getattr(mlp, "gate_last", False)
    require(not is_gated or is_swiglu, "a gated MLP other than SwiGLU")

    has_rope = getattr(model, "rope", None) is not None
    args |= _rope_args(model) if has_rope else {}
    args |= {"num_heads": heads, "dynamic_img_pad": divides(stem.patch_size, stem.img_size) or stem.dynamic_img_pad}
    state = dict(model.state_dict())
    if type(model) is relpos.VisionTransformerRelPos:
        own_args = _take_rel_pos(model, state)
    # With the arguments known, the format of timm's RoPE ViTs covers its other ViTs too.
    state = (SAM if is_sam else TIMM_MIXED).translate(state, Target(args, stem.img_size))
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
        "norm_layer": NORMS[type(blocks[0].norm1)],
        "act_layer": activation(mlp.act if pool is None else pool.mlp.act),
    }
    return Description("vit", args | own_args, state, carried_cfg(model))


def _sam_args(model: Any) -> Args:
    require(model.rope_global is None, "SAM's use_rope")
    require(isinstance(model.neck, nn.Sequential), "a SAM without a neck")
    require(type(model.head) is layers.ClassifierHead, "head_hidden_size")
    pooling, windows = model.head.global_pool.pool_type, [block.window_size for block in model.blocks]
    require(pooling in ("avg", "max", "avgmax"), f"SAM's global_pool={pooling!r}")
    return SAM_ARGS | {
        "global_pool": pooling,
        "init_values": 0 if isinstance(model.blocks[0].ls1, nn.Identity) else 1e-5,
        "rel_bias": "decomposed" if model.blocks[0].attn.use_rel_pos else "none",
        "window_size": only(set(filter(None, windows)) or {0}, "a window"),
        "global_attn_indexes": [i for i, window in enumerate(windows) if not window],
        "neck_chans": model.num_features,
    }


def _take_rel_pos(model: Any, state: State) -> Args:
    """Move the biases to our keys, and give their arguments. Each block gets its own copy of a shared one."""
    for key in [key for key in state if "rel_pos." in key]:
        del state[key]
    for i, block in enumerate(model.blocks):
        bias, path = block.attn.rel_pos or model.shared_rel_pos, f"blocks.{i}.attn.rel_bias"
        if type(bias) is layers.RelPosMlp:
            state |= bias.state_dict(prefix=f"{path}.")
            args = {"rel_bias": "mlp", "rel_bias_dim": bias.mlp.fc1.out_features, "rel_bias_mode": bias.mode}
        else:
            require(type(bias) is layers.RelPosBias, f"the bias {type(bias).__name__}")
            rows, args = bias.state_dict()[TABLE], {"rel_bias": "table"}
            if bias.prefix_tokens:
                rows, state[f"{path}.prefix"] = rows[:-3], rows[-3:].t()
            state[f"{path}.table"] = unflatten_table(rows, bias.window_size)
    return args | {"post_norm": type(model.blocks[0]) is relpos.ResPostRelPosBlock}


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
        **{name: getattr(rope, name.removeprefix("rope_")) for name in COORD_AUGMENTATIONS},
    }


def _finish_rope(model: Any, state: State, args: Args) -> None:
    """Apply what the modules show and a file would not: the reference grid, and the layout of the pairs."""
    for key in [key for key in state if key.endswith("train_grid")]:
        if args["rope_coords"] == "centered":
            del state[key]
        elif args["rope_coords"] == "rescaled":
            state[key] = size_buffer(model.rope.ref_feat_shape)
    if only({block.attn.rotate_half for block in model.blocks}, "a layout of RoPE's pairs"):
        interleave_halves(state, args["embed_dim"] // args["num_heads"])
