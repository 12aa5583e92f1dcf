"""DINOv2, with or without registers and SwiGLU."""

from ..format import Args, Config, Format, State, Target
from ..vit import plain_vit
from .common import BASE_SIZE, CONVENTIONS, KEYS, vit_args, without_empty_registers

_MLP_KEYS = {r"\.weights_in": ".fc1", r"\.(weights_out|down_proj)": ".fc2", "gate_proj": "fc1_g", "up_proj": "fc1_x"}


def _read_config(config: Config, state: State) -> Args:
    has_registers = config["model_type"] == "dinov2_with_registers"
    config = BASE_SIZE | {"patch_size": 16 if has_registers else 14, "layer_norm_eps": 1e-6} | config
    is_gated = config.get("use_swiglu_ffn", False)
    hidden = int(config["hidden_size"] * config.get("mlp_ratio", 4))
    if is_gated:  # two thirds as wide, rounded up to a multiple of 8, and always with SiLU
        hidden, config["hidden_act"] = -(-int(hidden * 2 / 3) // 8) * 8, "silu"
    return vit_args(config | {"intermediate_size": hidden}, state) | {
        "global_pool": "token_avg" if "head.weight" in state else "token",
        "swiglu_mlp": is_gated,
        "init_values": config.get("layerscale_value") or 1.0,
        "pos_embed_antialias": has_registers,
        "proj_drop_rate": 0.0,  # hidden_dropout_prob reaches the embeddings only
    }


def _reshape(state: State, target: Target) -> State:
    return plain_vit(without_empty_registers(state), target)


DINOV2 = Format(
    "transformers' DINOv2",
    "vit",
    r"(dinov2\w*\.)?encoder\.layer\.0\.layer_scale1\.lambda1",
    _reshape,
    KEYS | _MLP_KEYS,
    CONVENTIONS,
    ("dinov2", "dinov2_with_registers"),
    _read_config,
)
