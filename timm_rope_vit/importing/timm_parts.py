"""What every timm backbone shows alike: its stem, norms, MLP, rates and preprocessing."""

from typing import Any

import timm.layers as layers
from timm.models import get_pretrained_cfg_value, is_model_pretrained
from torch import nn

from ..formats.format import require
from ..formats.notes import without_head
from ..formats.tensors import mlp_ratio
from ..models.backbone import Backbone

_ACTIVATIONS = {"GELU": "gelu", "GELUTanh": "gelu_tanh", "QuickGELU": "quick_gelu", "SiLU": "silu", "ReLU": "relu"}
NORMS = {nn.LayerNorm: "layernorm", layers.LayerNorm: "layernorm", layers.RmsNorm: "rmsnorm"}
_CARRIED = (
    *("input_size", "test_input_size", "interpolation", "crop_pct", "test_crop_pct", "crop_mode", "mean", "std"),
    *("origin_url", "paper_name", "paper_ids", "label_names", "label_descriptions", "notes"),
)


def drop_rates(model: Any) -> dict[str, float]:
    """The rates of dropout and drop path. The last block has the full drop-path rate."""
    is_swin = hasattr(model, "layers")
    last = (model.layers[-1] if is_swin else model).blocks[-1]
    modules = {
        "drop_rate": model.head_drop if hasattr(model, "head_drop") else getattr(model.head, "drop", None),
        "proj_drop_rate": last.attn.proj_drop,
        "attn_drop_rate": last.attn.attn_drop,
    }
    rates = {name: float(getattr(module, "p", 0)) for name, module in modules.items()}
    rates["drop_path_rate"] = float(getattr(last.drop_path1, "drop_prob", 0))
    if not is_swin:
        rates["pos_drop_rate"] = float(model.pos_drop.p) if hasattr(model, "pos_drop") else 0.0
        rates["patch_drop_rate"] = float(getattr(getattr(model, "patch_drop", None), "prob", 0))
    return rates


def carried_cfg(model: Any) -> dict[str, Any]:
    source = getattr(model, "pretrained_cfg", {})
    cfg: dict[str, Any] = {key: source[key] for key in _CARRIED if key in source} | {"license": license_of(model)}
    if source.get("num_classes") != model.num_classes:
        cfg = without_head(cfg)
    stem = model.patch_embed
    # timm's config keeps the size of the published weights when a model of a fixed size is built for another.
    is_flexible = getattr(model, "dynamic_img_size", False) and source.get("fixed_input_size") is False
    size = tuple(cfg["input_size"][1:]) if isinstance(model, Backbone) or is_flexible else tuple(stem.img_size)
    if size != tuple(cfg.get("input_size", ())[1:]):
        cfg.pop("test_input_size", None)
    return cfg | {"input_size": (stem.proj.in_channels, *size)}


def license_of(model: nn.Module) -> str | None:
    """The config.json of timm's own repositories lacks the licence, which its registry has."""
    cfg = getattr(model, "pretrained_cfg", {})
    owner, _, name = (cfg.get("hf_hub_id") or "").partition("@")[0].partition("/")
    if not cfg.get("license") and owner == "timm" and is_model_pretrained(name):
        return get_pretrained_cfg_value(name, "license")
    return cfg.get("license")


def only(values: set[Any], what: str) -> Any:
    require(len(values) == 1, f"{what} that differs between layers")
    return next(iter(values))


def shared_args(model: Any, blocks: list[Any]) -> dict[str, Any]:
    stem = model.patch_embed
    require(type(stem) is layers.PatchEmbed, f"the stem {type(stem).__name__}")
    # SAM's neck has norms of its own kind and eps, as ours does.
    norms = [m for name, m in model.named_modules() if "Norm" in type(m).__name__ and not name.startswith("neck.")]
    for norm in norms:
        require(type(norm) in NORMS, f"the norm {type(norm).__name__}")
    dim, mlp = blocks[0].norm1.weight.shape[0], blocks[0].mlp
    require(type(mlp) in (layers.Mlp, layers.GluMlp, layers.SwiGLU), f"the MLP {type(mlp).__name__}")
    return drop_rates(model) | {
        "img_size": stem.img_size,
        "patch_size": stem.patch_size,
        "in_chans": stem.proj.in_channels,
        "num_classes": model.num_classes,
        "embed_dim": dim,
        "mlp_ratio": mlp_ratio(mlp.fc2.in_features, dim),
        "norm_eps": only({norm.eps for norm in norms}, "a norm's eps"),
        "rope": "none",
    }


def activation(module: nn.Module) -> str:
    name = type(module).__name__
    require(name in _ACTIVATIONS, f"the activation {name}")
    return "gelu_tanh" if getattr(module, "approximate", None) == "tanh" else _ACTIVATIONS[name]
