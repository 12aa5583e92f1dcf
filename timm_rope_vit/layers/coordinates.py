"""What the encodings that work on coordinates share: the rule that makes them, and the training grid."""

from collections.abc import Callable

import torch
from torch import Tensor

from .checks import Device, check_choice
from .encoding import Encoding
from .saved_sizes import fit_train_grid, size_buffer


class CoordinateEncoding(Encoding):
    train_grid: Tensor | None

    def __init__(self, coords: str, grid: tuple[int, ...] | None, device: Device) -> None:
        super().__init__()
        check_choice("rope_coords", coords, ("index", "rescaled", "centered"))
        if coords == "rescaled" and grid is None:
            raise ValueError("Rescaled coordinates map onto the training grid; pass it as grid=(height, width).")
        self.coords, self.initial_grid = coords, grid
        self.register_buffer("train_grid", size_buffer(grid, device) if grid else None)
        self.register_load_state_dict_pre_hook(fit_train_grid)

    def reset_parameters(self) -> None:
        if self.initial_grid is not None:
            self.set_train_grid(self.initial_grid)

    def set_train_grid(self, grid: tuple[int, ...]) -> None:
        """Replace the training grid, if this encoding has one."""
        if self.train_grid is not None:
            self.initial_grid = grid
            self.train_grid = size_buffer(grid, self.train_grid.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "CoordinateEncoding":
        def keep_precision(tensor: Tensor) -> Tensor:  # 16-bit frequencies are off by radians across a large grid
            moved = fn(tensor)
            return tensor.to(moved.device, torch.float32) if moved.element_size() < 4 else moved

        return super()._apply(keep_precision, recurse)


def at_least_float32(dtype: torch.dtype | None) -> torch.dtype:
    return torch.promote_types(dtype or torch.get_default_dtype(), torch.float32)


def check_has_grid(rule: str, grid: list[int]) -> None:
    if len(grid) == 0:
        raise ValueError(f'The rule "{rule}" needs a grid. With coords=, use "index", and scale them yourself.')
