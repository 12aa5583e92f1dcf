"""Read and check the sizes and names that several layers take."""

from collections.abc import Collection, Sequence

import torch

Device = torch.device | str | None
Size = int | Sequence[int]

_MAX_WINDOW_TOKENS = 512 * 512  # Swin-T's bias tables then take 0.6 GB


def check_choice(argument: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{argument} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def as_window(value: Size) -> tuple[int, int]:
    window = as_size("window_size", value)
    if window[0] * window[1] > _MAX_WINDOW_TOKENS:
        raise ValueError(f"window_size={window} is more than {_MAX_WINDOW_TOKENS:,} tokens; 7 to 40 is usual.")
    return window


def as_size(argument: str, value: Size) -> tuple[int, int]:
    """(height, width) from one number, or from a pair in any container (JSON gives a list)."""
    pair = tuple(value) if isinstance(value, Sequence) else (value, value)
    if len(pair) != 2 or not all(isinstance(side, int) and side > 0 for side in pair):
        raise ValueError(f"{argument} must be a positive integer or a (height, width) pair, not {value!r}.")
    return pair[0], pair[1]
