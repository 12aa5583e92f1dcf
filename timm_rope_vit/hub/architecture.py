"""Say what a model is. Its registered name is only a set of defaults, which a converted model overrides."""

from ..layers.bias import DecomposedBias, MlpBias, RelativeBias
from ..layers.distance import DistanceBias
from ..layers.rope import AxialRope, MixedRope
from ..models.backbone import Backbone

_FAMILIES = {"vit": "ViT", "swin": "Swin"}
_ENCODINGS: dict[type, str] = {
    AxialRope: "axial RoPE",
    MixedRope: "mixed RoPE",
    RelativeBias: "a bias table",
    MlpBias: "an MLP bias",
    DecomposedBias: "SAM's bias",
    DistanceBias: "the distance bias",
}


def architecture_in_words(model: Backbone) -> str:
    """Such as "a ViT of width 192 with an absolute embedding and mixed RoPE"."""
    encodings = ["an absolute embedding"] if model.pos_embed is not None else []
    for name, module in model.named_modules():
        if name.endswith((".rope", ".rel_bias")):
            encodings.append(_ENCODINGS.get(type(module), type(module).__name__))
    family = _FAMILIES[model.family]
    position = " and ".join(dict.fromkeys(encodings)) or "no position encoding"
    return f"a {family} of width {model.embed_dim} with {position}"
