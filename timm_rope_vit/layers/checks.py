"""Read and check the sizes and names that several layers take."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

Size = int | Sequence[int]


def check_choice(argument: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{argument} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def as_size(argument: str, value: Size) -> tuple[int, int]:
    """(height, width) from one number, or from a pair in any container (JSON gives a list)."""
    pair = tuple(value) if isinstance(value, Sequence) else (value, value)
    if len(pair) != 2 or not all(isinstance(side, int) and side > 0 for side in pair):
        raise ValueError(f"{argument} must be a positive integer or a (height, width) pair, not {value!r}.")
    return pair[0], pair[1]


def size_buffer(size: Sequence[int], device: torch.device | str | None = "cpu") -> Tensor:
    """A size as a checkpoint holds it. Averaging would truncate an integer: 0.9995 * 24 + 0.0005 * 24 < 24."""
    return torch.tensor(size, dtype=torch.float32, device=device)


def saved_size(buffer: Tensor, expected: Sequence[int] | None = None) -> tuple[int, ...]:
    """The size in a checkpoint that may have been averaged, merged or cast. Where a cast hid it, it is `expected`."""
    sides = buffer.tolist()
    if buffer.is_floating_point() and max(sides) >= 2 / torch.finfo(buffer.dtype).eps:
        if expected is None or size_buffer(expected).to(buffer.dtype).tolist() != sides:
            raise ValueError(
                f"The cast to {buffer.dtype} may have rounded this checkpoint's grid of {sides}. Build the model "
                "with the img_size and window_size that it was trained with, or load the float32 checkpoint."
            )
        return tuple(expected)
    slack = 0.25 if buffer.element_size() >= 4 else 0.5
    if not all(side >= 0.5 and abs(side - round(side)) <= slack for side in sides):
        raise ValueError(
            f"This checkpoint records a grid of {sides}, so it mixes models of different sizes, or was merged with "
            "weights that do not sum to one. Copy train_grid, window and pos_embed_grid from one of its sources."
        )
    return tuple(round(side) for side in sides)
