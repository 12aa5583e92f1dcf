"""Swin and SwinV2."""

from ...layers.checks import as_size
from ..format import Args, Config, Format, State, require
from ..swin import V2_ARGS, V2_CONVENTIONS, V2_KEYS, swin, swinv2
from ..tensors import TABLE
from .common import CONVENTIONS, KEYS, shared_args

_KEYS = KEYS | {r"^encoder\.": "", r"^embeddings\.norm": "patch_embed.norm", "^head": "head.fc"}
_KEYS |= {r"^hidden_states_norms\.stage(\d+)": lambda match: f"stage_norms.{int(match[1]) - 1}"}
_DEFAULTS: Config = {
    "patch_size": 4,
    "embed_dim": 96,
    "depths": [2, 2, 6, 2],
    "num_heads": [3, 6, 12, 24],
    "window_size": 7,
    "mlp_ratio": 4.0,
    "layer_norm_eps": 1e-5,
    "drop_path_rate": 0.1,
}


def _read_config(config: Config, state: State) -> Args:
    config = _DEFAULTS | config
    # The norms of transformers' stem and merging layers keep 1e-5 whatever the config says.
    require(
        config["layer_norm_eps"] == 1e-5, f"a Swin with two values of eps (layer_norm_eps={config['layer_norm_eps']})"
    )
    require("hidden_states_norms.stem.weight" not in state, "the stem among out_features")
    normalised = [i for i in range(len(config["depths"])) if f"stage_norms.{i}.weight" in state]
    of_a_backbone = {"stage_norms": normalised, "always_partition": True, "pyramid": True}
    return shared_args(config, state) | {
        **(of_a_backbone | {"final_norm": "norm.weight" in state} if normalised else {}),
        **{name: config[name] for name in ("embed_dim", "depths", "num_heads", "mlp_ratio")},
        "window_size": [as_size("window_size", config["window_size"])] * len(config["depths"]),
        "rel_bias": "table",
    }


def _read_v2_config(config: Config, state: State) -> Args:
    require("pos_embed" not in state, "SwinV2's use_absolute_embeddings")
    args = _read_config(config, state)
    rows, stages = args["img_size"][0] // args["patch_size"][0], len(args["depths"])
    return {
        **args,
        **V2_ARGS,
        # transformers fits each window to the height of its map once, when it builds the model.
        "window_size": [(min(window, rows // 2**i),) * 2 for i, (window, _) in enumerate(args["window_size"])],
        "pretrained_window_sizes": list(config.get("pretrained_window_sizes") or [0] * stages),
    }


def _caveat(args: Args) -> str | None:
    sides = [-(-side // patch) for side, patch in zip(args["img_size"], args["patch_size"], strict=True)]
    for depth, (window, _) in zip(args["depths"], args["window_size"], strict=True):
        if any(side % window for side in sides):
            return "At this image_size transformers' Swin attends to its padding, which ours masks"
        if depth > 1 and not args.get("always_partition") and min(sides) == window < max(sides):
            return "At this image_size transformers' Swin does not shift a map that is one window across, and ours does"
        sides = [-(-side // 2) for side in sides]
    return None


SWIN = Format(
    "transformers' Swin",
    "swin",
    rf"(swin\.)?encoder\.layers\.0\.blocks\.0\.attention\.\w+\.{TABLE}",
    swin,
    _KEYS,
    CONVENTIONS,
    ("swin",),
    _read_config,
    _caveat,
)
SWINV2 = Format(
    "transformers' SwinV2",
    "swin",
    r"(swinv2\.)?encoder\.layers\.0\.blocks\.0\.attention\.(self\.)?logit_scale",
    swinv2,
    _KEYS | {r"\.attention(\.self)?\.": ".attn.", "continuous_position_bias_mlp": "cpb_mlp"} | V2_KEYS,
    (*CONVENTIONS, *V2_CONVENTIONS),
    ("swinv2",),
    _read_v2_config,
    _caveat,
)
