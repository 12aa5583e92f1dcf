"""BEiT. A table that all blocks share becomes one copy in each."""

from ..format import Args, Config, Format, State, Target, require
from ..tensors import TABLE
from ..vit import plain_vit
from .common import CONVENTIONS, KEYS, vit_args

_DEFAULTS = {"patch_size": 16, "layer_norm_eps": 1e-12, "layer_scale_init_value": 0.1, "drop_path_rate": 0.1}


def _read_config(config: Config, state: State) -> Args:
    config = _DEFAULTS | config
    args, pools_mean = vit_args(config, state), config.get("use_mean_pooling", True)
    has_table = config.get("use_relative_position_bias") or config.get("use_shared_relative_position_bias")
    # transformers transposes the table of any other shape, and then stretches it back.
    require(not has_table or len(set(args["img_size"])) == 1, "BEiT's bias table with a non-square image_size")
    return args | {
        "rel_bias": "table" if has_table else "none",
        "qkv_bias": True,
        "init_values": max(config["layer_scale_init_value"], 0),
        "global_pool": "avg" if pools_mean else "token",
        "final_norm": not pools_mean or "fc_norm.weight" in state,  # the pooler, which may be absent, holds it
    }


def _reshape(state: State, target: Target) -> State:
    if (shared := state.pop("shared_table", None)) is not None:
        for key in (f"blocks.{i}.attn.{TABLE}" for i in range(target.args["depth"])):
            state[key] = shared + state.get(key, 0)
    return plain_vit(state, target)


BEIT = Format(
    "transformers' BEiT",
    "vit",
    rf"beit\.embeddings\.cls_token|(encoder\.layer|layers)\.0\.(lambda_1|(attention\.)*relative_position_bias\.{TABLE})",
    _reshape,
    {rf".*(encoder\.relative|shared)_position_bias\.{TABLE}": "shared_table", **KEYS, r"^pooler\.layernorm": "fc_norm"},
    CONVENTIONS,
    ("beit",),
    _read_config,
)
