"""The sizes that our checkpoints record beside the weights, and what loading fits or refuses.

Each layer fits a checkpoint to itself in a `load_state_dict` pre-hook. That also serves a layer in a user's network,
and timm's `checkpoint_path=` and `--resume`, which skip the checkpoint filter.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

State = dict[str, Tensor]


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


def fit_train_grid(encoding: Any, state: State, prefix: str, *_: object) -> None:
    """Take over the training grid, for an encoding that has an `initial_grid`."""
    grid = state.get(prefix + "train_grid")
    if grid is not None and not grid.is_meta:
        state[prefix + "train_grid"] = size_buffer(saved_size(grid, encoding.initial_grid), grid.device)
