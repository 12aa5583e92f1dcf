"""The arguments of timm's own ViTs and Swins: those that ours take under another name, and advice for the rest."""

from collections.abc import Collection, Mapping
from typing import Any

_RENAMED = {
    "rope_temperature": "rope_theta",
    "num_reg_tokens": "reg_tokens",
    "use_abs_pos_emb": "abs_pos",
    "scale_mlp": "scale_mlp_norm",
    "scale_attn_inner": "scale_attn_norm",
    "use_post_norm": "post_norm",
    "use_pre_transformer_norm": "pre_norm",
}
# timm's name -> the values that have a meaning here, each with the arguments that it stands for.
_CHOICES: dict[str, dict[object, dict[str, Any]]] = {
    "rope_type": {"cat": {"rope": "axial"}, "mixed": {"rope": "mixed"}},
    "rope_grid_indexing": {"xy": {"rope_axes": "xy"}, "ij": {"rope_axes": "yx"}},
    "pos_embed": {"learn": {"abs_pos": True}, "none": {"abs_pos": False}, "": {"abs_pos": False}},
    "weight_init": {"": {}, "reset": {}, "skip": {}},
    "fix_init": {False: {}},
    "no_embed_class": {True: {}},
    "qkv_fused": {True: {}},
    "rope_grid_offset": {0: {}},
    "rope_rotate_half": {False: {}},
    "strict_img_size": {False: {}},
}
_ONE_INIT = "Weights start as with timm's default, a truncated normal; initialise them yourself for another scheme."
_ADVICE = {
    "rope_type": 'Pass rope="axial" or "mixed". DINOv3\'s is rope="axial", rope_axes="yx", rope_coords="centered".',
    "rope_grid_indexing": 'Pass rope_axes="xy" or "yx".',
    "rope_grid_offset": 'Patches count from zero; rope_coords="centered" puts the origin in the middle.',
    "rope_rotate_half": "Pairs are adjacent channels here; timm_rope_vit.convert reorders trained weights.",
    "use_rot_pos_emb": 'Pass rope="axial", "mixed" or "none".',
    "attn_type": "There is one attention; rope, rel_bias, qk_norm and cosine_attn choose what it does.",
    "pos_embed": "Pass abs_pos=True or False.",
    "no_embed_class": "With abs_pos=True only patches get the embedding; a class token learns its own.",
    "use_fc_norm": "Pass fc_norm.",
    "use_post_transformer_norm": "Pass final_norm, and fc_norm to put that norm after the pooling.",
    "qkv_fused": "q, k and v always share one layer; timm_rope_vit.convert joins trained ones.",
    "strict_img_size": "These models take any image size.",
    "head_dim": "A head's width is embed_dim / num_heads.",
    "weight_init": _ONE_INIT,
    "fix_init": _ONE_INIT,
    "head_init_scale": _ONE_INIT,
}


def under_our_names(arguments: Mapping[str, Any], ours: Collection[str]) -> dict[str, Any]:
    """The arguments, with each of timm's replaced by those among `ours` that mean the same."""
    translated = dict(arguments)
    for name, value in arguments.items():
        meaning = _meaning(name, value)
        if meaning is None or not all(own_name in ours for own_name in meaning):
            continue
        del translated[name]
        for own_name, own_value in meaning.items():
            if translated.setdefault(own_name, own_value) != own_value:
                raise ValueError(
                    f"{name}={value!r} means {own_name}={own_value!r}, but that is {translated[own_name]!r}. "
                    "Pass one of the two, and for a saved model the one that its config.json has."
                )
    return translated


def _meaning(name: str, value: object) -> dict[str, Any] | None:
    """Our arguments for one of timm's, or None if we have none."""
    if name in _RENAMED:
        return {_RENAMED[name]: value}
    if name == "ref_feat_shape":  # `build` makes it the training grid
        return {} if value is None else {"rope_coords": "rescaled"}
    for choice, meaning in _CHOICES.get(name, {}).items():
        if value == choice:
            return meaning
    if name in _ADVICE and value is not None:
        raise TypeError(f"These models do not take timm's {name}={value!r}. {_ADVICE[name]}")
    return None
