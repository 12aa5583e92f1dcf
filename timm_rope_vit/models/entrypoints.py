"""The registered model names.

A saved `config.json` holds only the arguments that its author passed, so changing a default here,
or in a backbone's signature, changes every saved model.
"""

from typing import Any

from timm.models import generate_default_cfgs, register_model
from torch import nn

from ..formats.sam import SAM_ARGS
from ..formats.swin import V2_ARGS
from .backbone import Backbone
from .build import build
from .published import pretrained_cfgs
from .swin import SwinTransformer
from .vit import VisionTransformer

_VIT_SIZES: dict[str, dict[str, Any]] = {
    "tiny": {"embed_dim": 192, "depth": 12, "num_heads": 3},
    "small": {"embed_dim": 384, "depth": 12, "num_heads": 6},
    "base": {"embed_dim": 768, "depth": 12, "num_heads": 12},
    "large": {"embed_dim": 1024, "depth": 24, "num_heads": 16},
}
_SWIN_SIZES: dict[str, dict[str, Any]] = {
    "tiny": {"embed_dim": 96, "depths": (2, 2, 6, 2), "num_heads": (3, 6, 12, 24)},
    "small": {"embed_dim": 96, "depths": (2, 2, 18, 2), "num_heads": (3, 6, 12, 24)},
    "base": {"embed_dim": 128, "depths": (2, 2, 18, 2), "num_heads": (4, 8, 16, 32)},
    "large": {"embed_dim": 192, "depths": (2, 2, 18, 2), "num_heads": (6, 12, 24, 48)},
}
_FAMILIES: dict[str, dict[str, Any]] = {
    "vit_rope_axial": {"rope": "axial", "rope_theta": 100.0},
    "vit_rope_mixed": {"rope": "mixed", "rope_theta": 10.0},
    "vit_rope_axial_ape": {"rope": "axial", "rope_theta": 100.0, "abs_pos": True},
    "vit_rope_mixed_ape": {"rope": "mixed", "rope_theta": 10.0, "abs_pos": True},
    "vit_relbias": {"rel_bias": "table", "global_pool": "avg", "init_values": 0.1},
    "swin_rope_axial": {"rope": "axial", "rope_theta": 50.0},
    "swin_rope_mixed": {"rope": "mixed", "rope_theta": 10.0},
    "swin_relbias": {"rel_bias": "table"},
}

ENTRYPOINTS: dict[str, tuple[type[Backbone], dict[str, Any]]] = {
    f"{family}_{size}": (backbone, shape | position)
    for prefix, backbone, sizes in (("vit", VisionTransformer, _VIT_SIZES), ("swin", SwinTransformer, _SWIN_SIZES))
    for family, position in _FAMILIES.items()
    for size, shape in sizes.items()
    if family.startswith(prefix) and not (family.endswith("_ape") and size == "tiny")
}

_SAM = SAM_ARGS | {"img_size": 1024, "abs_pos": True, "window_size": 14, "neck_chans": 256}
_SAM_SIZES: dict[str, dict[str, Any]] = {
    "base": _VIT_SIZES["base"] | {"global_attn_indexes": (2, 5, 8, 11)},
    "large": _VIT_SIZES["large"] | {"global_attn_indexes": (5, 11, 17, 23)},
    "huge": {"embed_dim": 1280, "depth": 32, "num_heads": 16, "global_attn_indexes": (7, 15, 23, 31)},
}
_DINOV2 = {"img_size": 518, "patch_size": 14, "abs_pos": True, "pos_embed_antialias": False, "init_values": 1.0}
_FREE_DINOV2 = {"patch_size": 14, "init_values": 1.0, "rel_bias": "table", "coords": "index", "window_size": 16}
_PYRAMIDS: dict[str, dict[str, Any]] = {
    "dinov2": _DINOV2 | {"window_size": 37},  # the patches of 518 px, so smaller images are seen whole
    "rope_mixed": _FAMILIES["vit_rope_mixed"],
}
ENTRYPOINTS |= {f"vit_relbias_sam_{size}": (VisionTransformer, shape | _SAM) for size, shape in _SAM_SIZES.items()}
ENTRYPOINTS |= {
    f"swinv2_relbias_{size}": (SwinTransformer, shape | V2_ARGS | {"img_size": 256, "window_size": 8})
    for size, shape in _SWIN_SIZES.items()
}
ENTRYPOINTS |= {
    f"vit_pyramid_{source}_{size}": (VisionTransformer, _VIT_SIZES[size] | arguments | {"pyramid": True})
    for source, arguments in _PYRAMIDS.items()
    for size in ("small", "base", "large")
}
ENTRYPOINTS["vit_relbias_dinov2_small"] = (VisionTransformer, _VIT_SIZES["small"] | _FREE_DINOV2 | {"pyramid": True})

# `register_model` looks this name up in the entrypoint's module.
default_cfgs = generate_default_cfgs(
    {f"{name}.{tag}": cfg for name in ENTRYPOINTS for tag, cfg in pretrained_cfgs(*name.rsplit("_", 1)).items()}
)


def _register(name: str, backbone: type[Backbone], defaults: dict[str, Any]) -> None:
    def entrypoint(pretrained: bool = False, **kwargs: Any) -> nn.Module:
        return build(backbone, name, defaults, pretrained, kwargs)

    entrypoint.__name__ = entrypoint.__qualname__ = name
    entrypoint.__doc__ = f"A `{backbone.__name__}` with {defaults}."
    globals()[name] = register_model(entrypoint)


for _name, (_backbone, _defaults) in ENTRYPOINTS.items():
    _register(_name, _backbone, _defaults)
