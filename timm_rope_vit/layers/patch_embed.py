"""From images, clips or volumes of any size to a map of tokens."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import resample_patch_embed
from torch import Tensor, nn

from ..system.modes import current_mode, is_dynamic, is_readable, leaf
from .checks import Device, Size, as_size, axes_of


class PatchEmbed(nn.Module):
    """(batch, channels, *sides) -> (batch, *grid, dim), on as many axes as `patch_size` has, two or three.

    With `pad`, zeros at the end of each axis complete the last patches; without, they are dropped.
    `img_size` and `grid_size` are nominal: they size the learned tables, and constrain no input.
    """

    def __init__(
        self,
        img_size: Size,
        patch_size: Size,
        in_chans: int,
        dim: int,
        norm: nn.Module,
        pad: bool,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_chans, self.pad = in_chans, pad
        self.num_axes = 3 if axes_of(patch_size) == 3 else 2
        self.patch_size = as_size("patch_size", patch_size, self.num_axes)
        convolution: Callable[..., nn.Conv2d | nn.Conv3d] = nn.Conv3d if self.num_axes == 3 else nn.Conv2d
        self.proj = convolution(in_chans, dim, self.patch_size, self.patch_size, bias=bias, device=device, dtype=dtype)
        self.norm = norm
        self.set_input_size(img_size)

    def forward(self, x: Tensor) -> Tensor:
        x = self.proj(_whole_patches(x, self.channels(), list(self.patch_size), self.pad))
        return self.norm(x.permute([0, 2, 3, 1] if self.num_axes == 2 else [0, 2, 3, 4, 1]))

    def channels(self) -> int:
        """A user may replace `proj` by one for other channels, or wrap it in an adapter that does not show them."""
        return getattr(self.proj, "in_channels", self.in_chans)

    @torch.jit.ignore
    def dynamic_feat_size(self, img_size: Sequence[int]) -> tuple[int, ...]:
        """The grid of patches that an image of this size gives."""
        return tuple(_count(side, patch, self.pad) for side, patch in zip(img_size, self.patch_size, strict=True))

    def set_input_size(self, img_size: Size | None = None, patch_size: Size | None = None) -> None:
        new_img_size = self.img_size if img_size is None else as_size("img_size", img_size, self.num_axes)
        if patch_size is not None and (size := as_size("patch_size", patch_size, self.num_axes)) != self.patch_size:
            weight = self.proj.weight
            self.proj.weight = nn.Parameter(resample_kernel(weight.detach(), size), weight.requires_grad)
            self.patch_size = self.proj.kernel_size = self.proj.stride = size
        self.img_size: tuple[int, ...] = new_img_size
        self.grid_size = self.dynamic_feat_size(self.img_size)
        self.num_patches = math.prod(self.grid_size)


def resample_kernel(weight: Tensor, patch_size: tuple[int, ...]) -> Tensor:
    """The stem's kernel for patches of another height and width."""
    if weight.shape[2:-2] != patch_size[:-2]:
        raise ValueError(f"A patch of {tuple(weight.shape[2:])} can change only its height and width, not its depth.")
    planes = resample_patch_embed(weight.flatten(1, -3), list(patch_size[-2:]))
    return planes.reshape(*weight.shape[:2], *patch_size)


@leaf
def checked_sizes(image_sizes: Tensor | None, x: Tensor, patch_size: list[int], pad: bool) -> Tensor | None:
    """`image_sizes`, which may also be a list of rows, as a tensor on the device of the padded batch `x`."""
    if not isinstance(x, Tensor):
        raise ValueError(_why_no_batch(x))
    if image_sizes is None:
        return None
    sizes = image_sizes if isinstance(image_sizes, Tensor) else _as_tensor(image_sizes)
    if torch.jit.is_tracing():
        return sizes.to(x.device, torch.long)
    if sizes.is_floating_point() or sizes.dtype == torch.bool or list(sizes.shape) != [x.shape[0], x.ndim - 2]:
        raise ValueError(
            f"image_sizes must be whole numbers of pixels with the shape ({x.shape[0]}, {x.ndim - 2}), "
            f"one row for each image of the batch {list(x.shape)}. These are {sizes.dtype} of {list(sizes.shape)}."
        )
    sizes = sizes.long()
    sides = list(x.shape[2:])
    least = [1 if pad else patch for patch in patch_size]
    fits = torch.stack([(sizes[:, i] >= least[i]) & (sizes[:, i] <= sides[i]) for i in range(len(sides))]).all()
    if not is_readable(fits):
        torch._assert_async(fits, "image_sizes do not fit the batch.")  # checked on the device, so no one waits
    elif not bool(fits):
        raise ValueError(f"image_sizes must lie between {least} and the batch's {sides}, height before width.")
    return sizes.to(x.device)


def _why_no_batch(x: object) -> str:
    if isinstance(x, dict):
        return "Only the ViTs take a NaFlex batch. Give a Swin padded images and their image_sizes."
    return (
        f"A model takes one tensor, not a {type(x).__name__}. For images of several sizes, call "
        "batch, image_sizes = timm_rope_vit.pad_batch(images), and then model(batch, image_sizes=image_sizes)."
    )


def _as_tensor(rows: Sequence[Any]) -> Tensor:
    """Detection loaders keep each image's size in a tensor of its own, which `torch.as_tensor` cannot join."""
    is_split = isinstance(rows, (list, tuple)) and len(rows) > 0 and isinstance(rows[0], Tensor)
    return torch.stack(list(rows)) if is_split else torch.as_tensor(rows)


@leaf
def patch_counts(sizes: Tensor | None, patch_size: list[int], pad: bool) -> Tensor | None:
    """Each image's grid of patches, (batch, axes)."""
    if sizes is None:
        return None
    counts = [(sizes[:, axis] + (patch - 1 if pad else 0)) // patch for axis, patch in enumerate(patch_size)]
    return torch.stack(counts, dim=1)


def _count(side: int, patch: int, pad: bool) -> int:
    return (side + patch - 1) // patch if pad else side // patch


@leaf
def _whole_patches(x: Tensor, channels: int, patch_size: list[int], pad: bool) -> Tensor:
    shape = "(batch, channels, height, width)" if len(patch_size) == 2 else "(batch, channels, depth, height, width)"
    if x.ndim != 2 + len(patch_size):
        raise ValueError(f"Expected images of shape {shape}, not {list(x.shape)}.")
    if channels == 1 and not torch.jit.is_tracing() and x.shape[1] == 3:
        # transformers' pipeline opens every photo as RGB. These are the weights by which Pillow makes it grey.
        x = 0.299 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]
    if not torch.jit.is_tracing() and x.shape[1] != channels:
        raise ValueError(
            f"The model takes {channels} channels in {shape}, but the "
            f"input is {list(x.shape)}. Convert the images, or create the model with another in_chans."
        )
    sides = list(x.shape[2:])
    padding: list[int] = []  # a negative amount crops
    for axis, patch in enumerate(patch_size):
        padding = [0, _count(sides[axis], patch, pad) * patch - sides[axis]] + padding
    dynamic = is_dynamic(sides)
    x = F.pad(x, padding) if dynamic or sum(padding) != 0 else x
    # With channels last, a CPU's convolution writes tokens that need no transposing, and Inductor compiles the
    # backward pass once for all sizes. vmap knows no memory formats.
    if (x.is_cpu or dynamic) and current_mode() != "transform":
        return x.contiguous(memory_format=torch.channels_last if len(sides) == 2 else torch.channels_last_3d)
    return x
