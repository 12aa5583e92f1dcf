"""DINOv3: axial RoPE with rows first, centered coordinates and half-split pairs."""

import re

from ..format import Args, Config, Format, State, Target, require
from ..vit import interleave_halves, rope_vit
from .common import CONVENTIONS, KEYS, vit_args, without_empty_registers

_DEFAULTS = {
    "hidden_size": 384,
    "num_attention_heads": 6,
    "intermediate_size": 1536,
    "patch_size": 16,
    "layer_norm_eps": 1e-5,
    "rope_theta": 100.0,
    "pos_embed_rescale": 2.0,
    "use_gated_mlp": False,
    "key_bias": False,
    **dict.fromkeys(("query_bias", "value_bias", "proj_bias", "mlp_bias"), True),
}


def _read_config(config: Config, state: State) -> Args:
    config = _DEFAULTS | config
    args = vit_args(config, state)
    require(not config["use_gated_mlp"] or args["act_layer"] == "silu", "use_gated_mlp with a hidden_act but silu")
    return args | {
        "rope": "axial",
        "rope_theta": float(config["rope_theta"]),
        "rope_axes": "yx",
        "rope_coords": "centered",
        **{f"rope_{kind}_coords": config.get(f"pos_embed_{kind}") for kind in ("shift", "jitter", "rescale")},
        "qkv_bias": config["query_bias"] or config["key_bias"] or config["value_bias"],
        "proj_bias": config["proj_bias"] or config["mlp_bias"],
        "swiglu_mlp": config["use_gated_mlp"],
        "init_values": config.get("layerscale_value") or 1.0,
    }


def _reshape(state: State, target: Target) -> State:
    args = target.args
    up = "fc1_x" if "blocks.0.mlp.fc1_g.weight" in state else "fc1"
    state = {key.replace("up_proj", up): tensor for key, tensor in without_empty_registers(state).items()}
    state = rope_vit(state, Target(args | {"rope": "axial", "rope_axes": "yx"}, target.trained_size))
    interleave_halves(state, args["embed_dim"] // args["num_heads"])
    if args["proj_bias"]:  # one argument of ours covers the attention's output and the MLP
        for key in [key for key in state if re.search(r"\.(attn\.proj|fc\d)\.weight", key)]:
            state.setdefault(key.replace("weight", "bias"), state[key].new_zeros(len(state[key])))
    return {key: tensor for key, tensor in state.items() if not key.endswith("train_grid")}


DINOV3 = Format(
    "transformers' DINOv3",
    "vit",
    r"embeddings\.patch_embeddings\.weight",
    _reshape,
    KEYS | {"gate_proj": "fc1_g", "down_proj": "fc2"},
    (*CONVENTIONS, "rope_theta"),
    ("dinov3_vit",),
    _read_config,
)
