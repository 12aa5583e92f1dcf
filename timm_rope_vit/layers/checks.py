"""Read and check the sizes and names that several layers take."""

import math
from collections.abc import Collection, Sequence
from typing import TypedDict

import torch

Device = torch.device | str | None
Size = int | Sequence[int]

_MAX_WINDOW_TOKENS = 512 * 512  # Swin-T's bias tables then take 0.6 GB


class FactoryKwargs(TypedDict):
    """What timm calls `dd`."""

    device: Device
    dtype: torch.dtype | None


def check_choice(argument: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{argument} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def axes_of(value: Size | None) -> int:
    """How many sides a size has. One number stands for two."""
    return len(value) if isinstance(value, Sequence) else 2


def as_window(value: Size, axes: int = 2) -> tuple[int, ...]:
    window = as_size("window_size", value, axes)
    if math.prod(window) > _MAX_WINDOW_TOKENS:
        raise ValueError(f"window_size={window} is more than {_MAX_WINDOW_TOKENS:,} tokens; 7 to 40 is usual.")
    return window


def as_size(argument: str, value: Size, axes: int = 2) -> tuple[int, ...]:
    """A side for each axis, from one number, or from as many in any container (JSON gives a list)."""
    sides = tuple(value) if isinstance(value, Sequence) else (value,) * axes
    if not sides or len(sides) != axes or not all(isinstance(side, int) and side > 0 for side in sides):
        form = {2: "a (height, width) pair", 3: "(depth, height, width)"}.get(axes, f"{axes} of them")
        hint = " Three axes need a patch_size of three numbers." if (len(sides), axes) == (3, 2) else ""
        raise ValueError(f"{argument} must be a positive integer or {form}, not {value!r}.{hint}")
    return sides
