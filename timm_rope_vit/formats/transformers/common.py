"""The key names and config values that transformers' families share.

Every table of keys covers two spellings: that of the files, and that of the modules in transformers 5.
"""

from typing import Any

from ...layers.checks import as_size
from ..format import Args, Config, State, require
from ..tensors import TABLE, divides, mlp_ratio

CONVENTIONS = ("norm_eps", "act_layer")  # these stand in config.json only

KEYS: dict[str, Any] = {
    r"^(vit|deit|beit|swin|swinv2|dinov2|dinov2_with_registers|dinov3_vit|vision_model)\.": "",
    r"^embeddings\.(mask_token|position_ids)$|\.relative_position_index$": None,
    r"^embeddings\.patch_embeddings?(\.projection)?": "patch_embed.proj",
    r"^embeddings\.position_embedding(s|\.weight)": "pos_embed",
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.register_tokens": "reg_token",
    r"^(encoder\.|model\.)?layers?\.(?=\d+\.(?!blocks|downsample))": "blocks.",
    rf"\.(attention\.)*(self\.)?(relative_position_bias\.)?{TABLE}": f".attn.{TABLE}",
    r"\.(attention(\.attention|\.self)?|self_attn)\.(q|k|v)(uery|ey|alue|_proj)\.": r".attn.\3_proj.",
    r"\.(attention\.output\.dense|attention\.o_proj|self_attn\.out_proj)": ".attn.proj",
    r"\.intermediate\.dense": ".mlp.fc1",
    r"\.output\.dense": ".mlp.fc2",
    r"\.(layernorm_before|layer_norm1)": ".norm1",
    r"\.(layernorm_after|layer_norm2)": ".norm2",
    r"\.(?:layer_scale(\d)\.lambda1|lambda_(\d))": r".ls\1\2.gamma",
    r"^(post_)?layernorm": "norm",
    r"^classifier": "head",
}

# A config may leave out any value that equals its class's default. Most classes default to ViT-B.
BASE_SIZE = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072}

_ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate"), "gelu_tanh"),
    **dict.fromkeys(("silu", "swish"), "silu"),
    "hardswish": "hard_swish",
    **{name: name for name in ("quick_gelu", "relu", "relu6", "leaky_relu", "mish", "sigmoid", "tanh")},
}


def shared_args(config: Config, state: State) -> Args:
    """What both backbones read alike. `config` already holds the family's own defaults."""
    for name in ("pruned_heads", "quantization_config", "auto_map", "is_causal"):
        require(not config.get(name), f"the config's {name}")
    activation = config.get("hidden_act", "gelu")
    require(activation in _ACTIVATIONS, f"hidden_act={activation!r}")
    classifier = state.get("head.weight", state.get("head.fc.weight"))
    return {
        "img_size": as_size("image_size", config.get("image_size", 224)),
        "patch_size": as_size("patch_size", config["patch_size"]),
        "in_chans": config.get("num_channels", 3),
        "num_classes": 0 if classifier is None else len(classifier),
        "rope": "none",
        "rel_bias": "none",
        "abs_pos": "pos_embed" in state,
        "qkv_bias": config.get("qkv_bias", True),
        "norm_eps": config["layer_norm_eps"],
        "act_layer": _ACTIVATIONS[activation],
        "proj_drop_rate": config.get("hidden_dropout_prob", 0.0),
        "attn_drop_rate": config.get("attention_probs_dropout_prob", config.get("attention_dropout")) or 0.0,
        "drop_path_rate": config.get("drop_path_rate", 0.0),
    }


def vit_args(config: Config, state: State) -> Args:
    """A ViT that pools its class token. Each family then says where it differs."""
    config = BASE_SIZE | config
    require(config["hidden_size"], f"hidden_size={config['hidden_size']}")
    args, dim, heads = shared_args(config, state), config["hidden_size"], config["num_attention_heads"]
    require(isinstance(heads, int) and heads > 0, f"num_attention_heads={heads}")
    require(config.get("head_dim") in (None, dim // heads), f"head_dim={config.get('head_dim')}")
    return args | {
        "global_pool": "token",
        "embed_dim": dim,
        "depth": config["num_hidden_layers"],
        "num_heads": heads,
        "mlp_ratio": mlp_ratio(config["intermediate_size"], dim),
        "init_values": 0,
        "reg_tokens": state["reg_token"].shape[1] if "reg_token" in state else 0,
        # transformers drops the last, partial patches.
        "dynamic_img_pad": divides(args["patch_size"], args["img_size"]),
        "pos_drop_rate": args["proj_drop_rate"],
    }


def without_empty_registers(state: State) -> State:
    return {key: tensor for key, tensor in state.items() if key != "reg_token" or tensor.numel()}
