"""CLIP's vision tower. As in timm, the projection to the joint space becomes the head."""

from ..format import Args, Config, Format, State, Target
from ..vit import plain_vit
from .common import CONVENTIONS, KEYS, vit_args

TEXT_TOWER: dict[str, str | None] = {r"^(text_model\.|text_projection\.|logit_scale$|logit_bias$)": None}
_KEYS = {
    r"^embeddings\.class_embedding": "cls_token",
    "^pre_layrnorm": "norm_pre",
    r"^norm\.": "fc_norm.",  # it applies to the pooled token only
    "^visual_projection": "head",
}


def vision_config(config: Config) -> Config:
    """The vision tower's values, from a config of that tower or of both."""
    tower = config.get("vision_config_dict") or config.get("vision_config") or {}
    is_pair = not config["model_type"].endswith("_vision_model")
    return tower | {key: config.get(key) for key in ("quantization_config", "auto_map")} if is_pair else config


def _read_config(config: Config, state: State) -> Args:
    defaults = {"patch_size": 32, "layer_norm_eps": 1e-5, "hidden_act": "quick_gelu"}
    args = vit_args(defaults | vision_config(config), state) | {"pre_norm": True, "fc_norm": True}
    return args | {"global_pool": "avg", "final_norm": False} if "head.bias" in state else args


def _reshape(state: State, target: Target) -> State:
    if "head.bias" in state:  # the classifier averages the patches, and skips the last norm
        state = {key: tensor for key, tensor in state.items() if not key.startswith("fc_norm.")}
    elif "head.weight" in state:
        state["head.bias"] = state["head.weight"].new_zeros(len(state["head.weight"]))
    state |= {key: state[key].reshape(1, -1, state[key].shape[-1]) for key in {"cls_token", "pos_embed"} & set(state)}
    return plain_vit(state, target)


CLIP = Format(
    "transformers' CLIP",
    "vit",
    r"(vision_model\.)?embeddings\.class_embedding",
    _reshape,
    TEXT_TOWER | KEYS | _KEYS,
    CONVENTIONS,
    ("clip", "clip_vision_model"),
    _read_config,
)
