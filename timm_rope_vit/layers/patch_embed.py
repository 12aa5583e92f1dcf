"""From images of any size to a map of tokens."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import resample_patch_embed
from torch import Tensor, nn

from ..ops.modes import is_dynamic
from .checks import Size, as_size


class PatchEmbed(nn.Module):
    """(batch, channels, height, width) -> (batch, rows, columns, dim).

    With `pad`, zeros at the bottom and right complete the last patches; without, they are dropped.
    `img_size` and `grid_size` are nominal: they size the learned tables, and constrain no input.
    """

    def __init__(
        self, img_size: Size, patch_size: Size, in_chans: int, dim: int, norm: nn.Module, pad: bool, **conv: Any
    ) -> None:
        super().__init__()
        self.pad = pad
        self.patch_size = as_size("patch_size", patch_size)
        self.proj = nn.Conv2d(in_chans, dim, self.patch_size, self.patch_size, **conv)
        self.norm = norm
        self.set_input_size(img_size)

    def forward(self, x: Tensor) -> Tensor:
        x = _whole_patches(x, self.proj.in_channels, self.patch_size, self.pad)
        return self.norm(self.proj(x).permute(0, 2, 3, 1).contiguous())

    def dynamic_feat_size(self, img_size: tuple[int, int]) -> tuple[int, int]:
        """The grid of patches that an image of this size gives."""
        return _count(img_size[0], self.patch_size[0], self.pad), _count(img_size[1], self.patch_size[1], self.pad)

    def set_input_size(self, img_size: Size | None = None, patch_size: Size | None = None) -> None:
        if img_size is not None:
            self.img_size = as_size("img_size", img_size)
        if patch_size is not None and (size := as_size("patch_size", patch_size)) != self.patch_size:
            weight = self.proj.weight
            self.proj.weight = nn.Parameter(resample_patch_embed(weight.detach(), list(size)), weight.requires_grad)
            self.patch_size = self.proj.kernel_size = self.proj.stride = size
        self.grid_size = self.dynamic_feat_size(self.img_size)
        self.num_patches = self.grid_size[0] * self.grid_size[1]


def _count(side: int, patch: int, pad: bool) -> int:
    return (side + patch - 1) // patch if pad else side // patch


@torch.fx.wrap
def _whole_patches(x: Tensor, channels: int, patch_size: tuple[int, int], pad: bool) -> Tensor:
    if x.ndim != 4:
        raise ValueError(f"Expected images of shape (batch, channels, height, width), not {list(x.shape)}.")
    if not torch.jit.is_tracing() and x.shape[1] != channels:
        raise ValueError(
            f"The model takes {channels} channels in (batch, channels, height, width), but the "
            f"input is {list(x.shape)}. Convert the images, or create the model with another in_chans."
        )
    tall, wide = patch_size
    bottom, right = _count(x.shape[2], tall, pad) * tall - x.shape[2], _count(x.shape[3], wide, pad) * wide - x.shape[3]
    if is_dynamic(list(x.shape[2:])):
        # Unless its input has channels last, Inductor compiles a convolution's backward pass anew for other sizes.
        return F.pad(x, (0, right, 0, bottom)).contiguous(memory_format=torch.channels_last)
    return F.pad(x, (0, right, 0, bottom)) if bottom != 0 or right != 0 else x  # a negative amount crops
