"""SigLIP's vision tower, which pools by attention."""

from ..format import Args, Config, Format, State, Target
from ..vit import plain_vit
from .clip import TEXT_TOWER, vision_config
from .common import CONVENTIONS, KEYS, vit_args

_POOL_KEYS = {
    r"^(vision_model\.)?head\.": "attn_pool.",
    r"^attn_pool\.probe": "attn_pool.latent",
    r"^attn_pool\.attention\.out_proj": "attn_pool.proj",
    r"^attn_pool\.layernorm": "attn_pool.norm",
}


def _read_config(config: Config, state: State) -> Args:
    defaults = {"patch_size": 16, "layer_norm_eps": 1e-6, "hidden_act": "gelu_pytorch_tanh"}
    config = defaults | vision_config(config)
    pools_by_attention = config.get("vision_use_head", True) and "head.weight" not in state
    pool = "map" if pools_by_attention else "avg"
    return vit_args(config, state) | {"class_token": False, "global_pool": pool, "fc_norm": False}


def _reshape(state: State, target: Target) -> State:
    if "head.weight" in state:  # the classifier averages the patches instead
        state = {key: tensor for key, tensor in state.items() if not key.startswith("attn_pool.")}
    for kind in ("weight", "bias"):
        if (qkv := state.pop(f"attn_pool.attention.in_proj_{kind}", None)) is not None:
            state[f"attn_pool.q.{kind}"], state[f"attn_pool.kv.{kind}"] = qkv.tensor_split([len(qkv) // 3])
    if "pos_embed" in state:
        state["pos_embed"] = state["pos_embed"][None]
    return plain_vit(state, target)


SIGLIP = Format(
    "transformers' SigLIP",
    "vit",
    r"(vision_model\.)?embeddings\.patch_embedding\.bias",
    _reshape,
    TEXT_TOWER | _POOL_KEYS | KEYS,
    CONVENTIONS,
    ("siglip", "siglip_vision_model"),
    _read_config,
)
