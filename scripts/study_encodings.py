"""Remedies for other image sizes that the package does not ship, registered as any user would."""

import math

import torch
from torch import Tensor, nn

from timm_rope_vit import AxialRope, EncodingSpec, register_encoding


@register_encoding("rel_bias", "alibi")
class DistanceBias(nn.Module):
    """ALiBi in 2D: each head lowers a logit in proportion to the distance, at its own slope."""

    slopes: Tensor

    def __init__(self, spec: EncodingSpec) -> None:
        super().__init__()
        self.train_grid = spec.grid if spec.rope_coords == "rescaled" else None
        self.register_buffer("slopes", 2 ** -torch.linspace(0, 3, spec.num_heads, device=spec.device))

    def forward(self, grid: tuple[int, int]) -> Tensor:
        dy, dx = (
            torch.arange(1 - side, side, device=self.slopes.device) * extent / side
            for side, extent in zip(grid, self.train_grid or grid, strict=True)
        )
        return -self.slopes[:, None, None] * torch.hypot(dy[:, None], dx)


@register_encoding("rope", "jittered")
class JitteredRope(AxialRope):
    """Axial RoPE whose coordinates, in training, are rescaled by 1/2 to 2 and shifted by up to half the grid."""

    def __init__(self, spec: EncodingSpec) -> None:
        super().__init__(spec.head_dim, spec.rope_theta, spec.rope_axes, spec.rope_coords, spec.grid, spec.device)

    def forward(self, grid: tuple[int, int]) -> Tensor:
        angles = super().forward(grid)
        if not self.training:
            return angles
        shift = (torch.rand(2, device=angles.device) - 0.5) * self.train_grid.flip(0)
        return angles * 2 ** (2 * torch.rand(()) - 1) + (shift[:, None, None] * self.freqs).sum(0)


def scale_logits_with_tokens(model: nn.Module) -> None:
    """Multiply the logits by log(tokens) / log(training tokens), which needs no retraining."""

    def rescale(attn: nn.Module, inputs: tuple) -> None:
        attn.scale = attn.head_dim**-0.5 * math.log(inputs[0].shape[1], model.patch_embed.num_patches + 1)

    for block in model.blocks:
        block.attn.register_forward_pre_hook(rescale)
