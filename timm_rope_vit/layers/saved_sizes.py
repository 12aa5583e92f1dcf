"""The sizes that our checkpoints record beside the weights, and what loading fits or refuses.

`fit_*` are `load_state_dict` pre-hooks. So they also serve a layer in a user's network, and timm's
`checkpoint_path=` and `--resume`, which skip the checkpoint filter.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..ops.resample import resample_offsets, resample_table

if TYPE_CHECKING:
    from .bias import DecomposedBias, MlpBias, RelativeBias
    from .coordinates import CoordinateEncoding
    from .rope import Rope
    from .stage import Stage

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


def fit_table(bias: "RelativeBias", state: State, prefix: str, *_: object) -> None:
    """Fit a bias table to the layer's grid."""
    saved = state.get(prefix + "table")
    if saved is not None and saved.ndim == bias.table.ndim:
        state[prefix + "table"] = resample_table(saved, list(bias.grid), None, bias.keeps_scale)


def fit_offsets(bias: "DecomposedBias", state: State, prefix: str, *_: object) -> None:
    """Fit SAM's two tables to the layer's grid."""
    for axis, name in enumerate(("rows", "columns")):
        if prefix + name in state:
            state[prefix + name] = resample_offsets(state[prefix + name], list(bias.grid), axis, None, bias.keeps_scale)


def fit_window(stage: "Stage", state: State, prefix: str, *_: object) -> None:
    """Refuse weights from another window, which no weight's shape would show."""
    for key, saved in state.items():
        if key.startswith(prefix) and key.endswith(".attn.window") and not saved.is_meta:
            if (window := saved_size(saved, stage.window_size)) != stage.window_size:
                raise ValueError(
                    f"{prefix[:-1]} was trained with window_size={window}, but the model has {stage.window_size}. "
                    "Build it with the first; set_input_size(window_size=...) then changes the window."
                )
            state[key] = size_buffer(window, saved.device)


def fit_train_grid(encoding: "CoordinateEncoding | MlpBias", state: State, prefix: str, *_: object) -> None:
    """Take over the training grid."""
    grid = state.get(prefix + "train_grid")
    if grid is not None and not grid.is_meta:
        state[prefix + "train_grid"] = size_buffer(saved_size(grid, encoding.initial_grid), grid.device)


def fit_freqs(rope: "Rope", state: State, prefix: str, *_: object) -> None:
    """Take over learned frequencies. Fixed ones must be the layer's own."""
    freqs = state.get(prefix + "freqs")
    if freqs is None:
        return
    if freqs.shape != rope.freqs.shape:
        raise ValueError(
            f"{prefix}freqs is {tuple(freqs.shape)} in the checkpoint but {tuple(rope.freqs.shape)} here. "
            "Build the model with the checkpoint's rope (axial or mixed), width, num_heads and number of axes."
        )
    if not isinstance(rope.freqs, torch.nn.Parameter) and not freqs.is_meta:
        freqs = _exact_axial(rope, freqs)
    state[prefix + "freqs"] = freqs.to(rope.freqs.dtype)


def _exact_axial(rope: "Rope", saved: Tensor) -> Tensor:
    """A checkpoint may have been stored in 16 bits; the exact frequencies then replace the rounded ones."""
    own = rope.initial_freqs()
    roundings = (own.to(dtype).float() for dtype in (torch.float32, torch.float16, torch.bfloat16))
    if not any(torch.allclose(saved.cpu().float(), rounded, rtol=1e-4, atol=1e-6) for rounded in roundings):
        axes = "xy" if saved[0, 0, 0] > 0 else "yx"
        ladder = saved[0][saved[0] > 0]
        theta = float(ladder[-1]) ** (-len(ladder) / max(len(ladder) - 1, 1))
        raise ValueError(
            f"These weights were trained with rope_theta={theta:.5g} and rope_axes={axes!r}, but the model "
            f"has rope_theta={rope.theta:.5g} and rope_axes={rope.axes!r}. Build it with the first pair."
        )
    return own.to(saved.device)
