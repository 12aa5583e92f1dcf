"""ViT and DeiT. DeiT's distillation token becomes a register, which takes part in attention as before."""

from ..format import Args, Config, Format, State, require
from ..vit import plain_vit
from .common import CONVENTIONS, KEYS, vit_args


def _read_config(config: Config, state: State) -> Args:
    require(
        "distillation_classifier.weight" not in state, "a distillation head (DeiTForImageClassificationWithTeacher)"
    )
    return vit_args({"patch_size": 16, "layer_norm_eps": 1e-12} | config, state)


VIT = Format(
    "transformers' ViT",
    "vit",
    r"(vit\.|deit\.)?embeddings\.cls_token",
    plain_vit,
    KEYS | {r"^embeddings\.distillation_token": "reg_token"},
    CONVENTIONS,
    ("vit", "deit"),
    _read_config,
)
