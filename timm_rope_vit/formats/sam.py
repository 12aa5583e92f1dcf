"""SAM's image encoder as timm saves it, and as Meta's own code does."""

from ..layers.saved_sizes import size_buffer
from .format import Args, Format, State, Target

# What every SAM encoder is, whatever its size.
SAM_ARGS: Args = {
    "rel_bias": "decomposed",
    "window_mode": "padded",
    "class_token": False,
    "global_pool": "avg",
    "final_norm": False,
    "init_values": 0,
}
KEYS: dict[str, str | None] = {
    r"^(prompt_encoder|mask_decoder|shared_image_embedding)\.": None,
    r"^(image|vision)_encoder\.": "",
    r"\.rel_pos_h$": ".rel_bias.rows",
    r"\.rel_pos_w$": ".rel_bias.columns",
    r"\.mlp\.lin": ".mlp.fc",
    r"^head\.fc\.": "head.",
}
CONVENTIONS = ("norm_eps", "window_size", "global_attn_indexes")  # the tables would stretch to any others


def sam(state: State, target: Target) -> State:
    """Flatten the absolute embedding, which SAM stores as a map."""
    if "pos_embed" in state:
        state["pos_embed_grid"] = size_buffer(state["pos_embed"].shape[1:3])
        state["pos_embed"] = state["pos_embed"].flatten(1, 2)
    return state


SAM = Format("SAM", "vit", r"(image_encoder\.)?blocks\.0\.attn\.rel_pos_h", sam, KEYS, CONVENTIONS)
