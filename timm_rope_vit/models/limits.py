"""The range of each numeric argument. The upper ends keep a damaged or hostile config from filling the memory."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

MAX_PATCHES = 2**20  # in a learned embedding or table

_RANGES: dict[str, tuple[float, float]] = {
    **dict.fromkeys(("depth", "depths"), (0, 512)),
    **dict.fromkeys(("embed_dim", "rel_bias_dim", "in_chans"), (1, 16_384)),
    **dict.fromkeys(("reg_tokens", "neck_chans", "pixel_head_chans"), (0, 16_384)),
    **dict.fromkeys(("img_size", "input_size"), (1, 32_768)),
    **dict.fromkeys(("drop_rate", "proj_drop_rate", "attn_drop_rate", "drop_path_rate", "pos_drop_rate"), (0, 1)),
    **dict.fromkeys(("rope_jitter_coords", "rope_rescale_coords"), (1, 1024)),
    "rope_shift_coords": (0, 32_768),
    "patch_size": (1, 1024),
    "num_heads": (1, 1024),
    "num_classes": (-1, 10_000_000),  # timm reads -1 as no classifier
    "mlp_ratio": (0, 64),
    "norm_eps": (0, 1),
}
_MAX_STAGES = 8  # each doubles the width


def check_ranges(arguments: Mapping[str, Any]) -> None:
    """Check those of the arguments that are numbers. Values of another type get their errors where they are used."""
    for name, (low, high) in _RANGES.items():
        if not all(low <= number <= high for number in _numbers(arguments.get(name))):
            raise ValueError(f"{name} must lie between {low:,} and {high:,}, not be {arguments[name]}.")
    if not all(0 <= rate < 1 for rate in _numbers(arguments.get("patch_drop_rate"))):
        raise ValueError(f"patch_drop_rate must be at least 0 and below 1, not {arguments['patch_drop_rate']}.")
    if len(_numbers(arguments.get("depths"))) > _MAX_STAGES:
        raise ValueError(f"depths must have at most {_MAX_STAGES} stages, not {len(arguments['depths'])}.")


def check_learned_grid(grid: Sequence[int]) -> None:
    if math.prod(grid) > MAX_PATCHES:
        raise ValueError(
            f"img_size gives a grid of {tuple(grid)}, but a learned embedding or table covers at most "
            f"{MAX_PATCHES:,} patches. Pass the size of the training images; larger inputs need no larger img_size."
        )


def _numbers(value: object) -> list[Any]:
    values = value if isinstance(value, list | tuple) else [value]
    return [number for number in values if isinstance(number, Real)]
