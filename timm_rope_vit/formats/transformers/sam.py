"""SAM's image encoder, alone or inside the whole model."""

from ..format import Args, Config, Format, State
from ..sam import CONVENTIONS, KEYS, SAM_ARGS, sam
from .common import BASE_SIZE, vit_args

_DEFAULTS: Config = BASE_SIZE | {
    "image_size": 1024,
    "patch_size": 16,
    "layer_norm_eps": 1e-6,
    "mlp_ratio": 4.0,
    "output_channels": 256,
    "use_rel_pos": True,
    "window_size": 14,
    "global_attn_indexes": [2, 5, 8, 11],
}
_KEYS = {
    r"^patch_embed\.projection": "patch_embed.proj",
    r"^layers\.": "blocks.",
    **{rf"^neck\.{name}": f"neck.{i}" for i, name in enumerate(("conv1", "layer_norm1", "conv2", "layer_norm2"))},
    r"\.layer_norm": ".norm",
}


def _read_config(config: Config, state: State) -> Args:
    config = _DEFAULTS | ((config.get("vision_config") or {}) if config["model_type"] == "sam" else config)
    hidden = config.get("mlp_dim") or int(config["hidden_size"] * config["mlp_ratio"])
    return {
        **vit_args(config | {"intermediate_size": hidden}, state),
        **SAM_ARGS,
        "rel_bias": "decomposed" if config["use_rel_pos"] else "none",
        "window_size": config["window_size"],
        # transformers ignores an index beyond the last block.
        "global_attn_indexes": sorted(
            {i for i in config["global_attn_indexes"] if 0 <= i < config["num_hidden_layers"]}
        ),
        "neck_chans": config["output_channels"],
    }


SAM = Format(
    "transformers' SAM",
    "vit",
    r"(vision_encoder\.)?layers\.0\.attn\.rel_pos_h",
    sam,
    KEYS | _KEYS,
    (*CONVENTIONS, "act_layer"),
    ("sam", "sam_vision_model"),
    _read_config,
)
