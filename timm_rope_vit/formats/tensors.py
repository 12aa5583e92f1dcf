"""Rewrites of tensors and sizes that formats of both backbones need."""

import math
import re
from collections.abc import Sequence

import torch
from einops import rearrange
from torch import Tensor

from .format import Size, State

STEM = "patch_embed.proj.weight"
TABLE = "relative_position_bias_table"  # the flat (offsets, heads) table, under its usual name
# Buffers that follow from the grid.
DERIVED = r"(freqs_t_[xy]|rope_t_[xy]|attn_mask|relative_position_index|relative_coords_table)$"


def pack_projections(state: State) -> None:
    """Fuse separate q, k and v projections, and a SwiGLU's two input layers. An absent bias is zero."""
    for packed, parts in {"qkv": ("q_proj", "k_proj", "v_proj"), "fc1": ("fc1_g", "fc1_x")}.items():
        for key in list(state):
            if key in state and (match := re.fullmatch(rf"(.+)\.(?:{'|'.join(parts)})\.(weight|bias)", key)):
                (path, kind), zeros = match.groups(), torch.zeros_like(state[key])
                if kind == "weight" and (lost := [part for part in parts if f"{path}.{part}.weight" not in state]):
                    raise ValueError(f"The checkpoint is incomplete: it lacks {path}.{lost[0]}.weight.")
                tensors = [state.pop(f"{path}.{part}.{kind}", zeros) for part in parts]
                state[f"{path}.{packed}.{kind}"] = torch.cat(tensors)
    for attn in [key.removesuffix(".q_bias") for key in state if key.endswith(".q_bias")]:
        q_bias, v_bias = state.pop(f"{attn}.q_bias"), state.pop(f"{attn}.v_bias")
        state[f"{attn}.qkv.bias"] = torch.cat((q_bias, torch.zeros_like(q_bias), v_bias))


def unflatten_table(rows: Tensor, grid: Size) -> Tensor:
    return rearrange(rows, "(dy dx) h -> h dy dx", dy=2 * grid[0] - 1)


def grid_of_tokens(counts: Sequence[int], candidates: Sequence[Size]) -> Size:
    """The first candidate whose number of entries is among `counts`, or else the first such square."""
    squares = [(math.isqrt(count),) * 2 for count in counts if count > 0]
    for grid in (*candidates, *squares):
        if grid[0] * grid[1] in counts:
            return grid[0], grid[1]
    raise ValueError(
        f"The checkpoint has a position tensor of {counts[0]} entries, which fits no grid of this model. "
        "Pass the img_size and window_size that it was trained with, or use timm_rope_vit.convert."
    )


def grid_of_table(rows: int, candidates: Sequence[Size]) -> Size:
    down, across = grid_of_tokens([rows], [(2 * height - 1, 2 * width - 1) for height, width in candidates])
    return (down + 1) // 2, (across + 1) // 2


def mlp_ratio(hidden: int, dim: int) -> float:
    """The ratio that gives back `hidden` when a model rounds it down."""
    ratio = hidden / dim
    return ratio if int(dim * ratio) == hidden else math.nextafter(ratio, math.inf)


def divides(patch_size: Sequence[int], img_size: Sequence[int]) -> bool:
    return all(side % patch == 0 for side, patch in zip(img_size, patch_size, strict=True))
