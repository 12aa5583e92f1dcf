"""From images of any size to a map of tokens."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import register_notrace_module, resample_patch_embed
from torch import Tensor, nn

from ..ops.eager import is_dynamic, is_plain
from .checks import as_size


@register_notrace_module
class PatchEmbed(nn.Module):
    """(batch, channels, height, width) -> (batch, rows, columns, embed_dim).

    With `pad`, zeros at the bottom and right complete the last patches; without, they are dropped.
    `img_size` and `grid_size` are nominal: they size the learned tables, and constrain no input.
    """

    def __init__(
        self,
        img_size: int | tuple[int, int],
        patch_size: int | tuple[int, int],
        in_chans: int,
        embed_dim: int,
        norm_layer: Callable[..., nn.Module] | None = None,
        bias: bool = True,
        pad: bool = True,
        **dd: Any,
    ) -> None:
        super().__init__()
        self.pad = pad
        self.patch_size = as_size("patch_size", patch_size)
        self.proj = nn.Conv2d(in_chans, embed_dim, self.patch_size, self.patch_size, bias=bias, **dd)
        self.norm = norm_layer(embed_dim, **dd) if norm_layer else nn.Identity()
        self.set_input_size(img_size)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 4:
            raise ValueError(f"Expected images of shape (batch, channels, height, width), not {list(x.shape)}.")
        if x.shape[1] != self.proj.in_channels:
            raise ValueError(
                f"The model takes {self.proj.in_channels} channels in (batch, channels, height, width), but the "
                f"input is {list(x.shape)}. Convert the images, or create the model with another in_chans."
            )
        tall, wide = self.patch_size
        rows, columns = self.dynamic_feat_size((x.shape[2], x.shape[3]))
        bottom, right = rows * tall - x.shape[2], columns * wide - x.shape[3]
        if is_dynamic(x.shape[2], x.shape[3]) or bottom != 0 or right != 0:
            x = F.pad(x, (0, right, 0, bottom))  # a negative amount crops
        if not torch.jit.is_scripting():
            # Inductor compiles a convolution's backward pass anew for every image size.
            if torch.compiler.is_compiling() and not torch.compiler.is_exporting() and is_plain(self.proj):
                patches = x.unflatten(3, (columns, wide)).unflatten(2, (rows, tall)).permute(0, 2, 4, 1, 3, 5)
                return self.norm(F.linear(patches.flatten(3), self.proj.weight.flatten(1), self.proj.bias))
        return self.norm(self.proj(x).permute(0, 2, 3, 1).contiguous())

    def dynamic_feat_size(self, img_size: tuple[int, int]) -> tuple[int, int]:
        """The grid of patches that an image of this size gives."""
        tall, wide = self.patch_size
        if self.pad:
            return (img_size[0] + tall - 1) // tall, (img_size[1] + wide - 1) // wide
        return img_size[0] // tall, img_size[1] // wide

    def set_input_size(
        self, img_size: int | tuple[int, int] | None = None, patch_size: int | tuple[int, int] | None = None
    ) -> None:
        if img_size is not None:
            self.img_size = as_size("img_size", img_size)
        if patch_size is not None and (size := as_size("patch_size", patch_size)) != self.patch_size:
            weight = self.proj.weight
            self.proj.weight = nn.Parameter(resample_patch_embed(weight.detach(), list(size)), weight.requires_grad)
            self.patch_size = self.proj.kernel_size = self.proj.stride = size
        self.grid_size = self.dynamic_feat_size(self.img_size)
        self.num_patches = self.grid_size[0] * self.grid_size[1]
