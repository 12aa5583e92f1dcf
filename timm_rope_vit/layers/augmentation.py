"""Vary RoPE's coordinates in training, as timm's `rope_shift_coords` and its two siblings do."""

import math

import torch
from torch import Tensor, nn

from ..system.modes import leaf


class CoordAugmentation(nn.Module):
    """Draws the one warp that all blocks of a pass share. It travels in the layout, so checkpointing repeats no draw.

    Each axis is shifted uniformly within `shift`, and then scaled log-uniformly within `jitter`. All axes are then
    scaled by one such draw within `rescale`.
    """

    def __init__(self, num_axes: int, shift: float | None, jitter: float | None, rescale: float | None) -> None:
        super().__init__()
        self.num_axes = num_axes
        self.shift, self.jitter, self.rescale = float(shift or 0), float(jitter or 1), float(rescale or 1)

    def forward(self, x: Tensor) -> Tensor | None:
        """(2, axes) on the device of `x`: each axis's shift, and its factor. None in eval mode."""
        return _draw(x, self.num_axes, self.shift, self.jitter, self.rescale, self.training)

    def extra_repr(self) -> str:
        return f"shift={self.shift}, jitter={self.jitter}, rescale={self.rescale}"


@leaf
def _draw(x: Tensor, num_axes: int, shift: float, jitter: float, rescale: float, training: bool) -> Tensor | None:
    if not training:
        return None
    noise = 2 * torch.rand([3, num_axes], dtype=torch.float32, device=x.device) - 1
    log_factors = math.log(jitter) * noise[1] + math.log(rescale) * noise[2, 0]
    return torch.stack((shift * noise[0], log_factors.exp()))
