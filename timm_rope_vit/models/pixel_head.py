"""A segmenter's decoders, which sharpen a ViT's patch features with the pixels under them.

Each takes a list of (batch, patch_dim, rows, columns) and the pixels of exactly those patches. In eval mode every
layer is local, so a band of an image can be decoded by itself. No layer depends on the classes, so timm can replace
the classifier as it does any other.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from ..layers.checks import FactoryKwargs

REACH = 28  # the pixels on each side that a feature of either head depends on, besides the patches there
_FEATURE_DROPOUT = 0.2


class DilatedHead(nn.Module):
    """One map -> features at half the pixels' resolution."""

    def __init__(self, in_chans: int, patch_dim: int, chans: int, dd: FactoryKwargs) -> None:
        super().__init__()
        self.project = _projection(patch_dim, chans, dd)
        self.stem = _convolution(in_chans, chans, dd, stride=2)
        self.refine = nn.Sequential(*(_convolution(chans, chans, dd, dilation=step) for step in (1, 2, 4)))

    def forward(self, maps: list[Tensor], pixels: Tensor) -> Tensor:
        fine = self.stem(pixels)
        coarse = resized_like(self.project(maps[0]), fine)
        return coarse + self.refine(coarse + fine)


class UNetHead(nn.Module):
    """A map for each scale -> features at the pixels' resolution. The maps join a small U-Net at a stride of 4."""

    def __init__(self, in_chans: int, patch_dim: int, chans: int, scales: int, dd: FactoryKwargs) -> None:
        super().__init__()
        self.down1 = _convolution(in_chans, chans, dd)
        self.down2 = _convolution(chans, 2 * chans, dd, stride=2)
        self.down4 = _convolution(2 * chans, 3 * chans, dd, stride=2)
        self.project = nn.ModuleList(_projection(patch_dim, 3 * chans, dd) for _ in range(scales))
        self.mix = nn.Sequential(*(_convolution(3 * chans, 3 * chans, dd, dilation=step) for step in (1, 2)))
        self.up2 = _Up(3 * chans, 2 * chans, dd)
        self.up1 = _Up(2 * chans, chans, dd)

    def forward(self, maps: list[Tensor], pixels: Tensor) -> Tensor:
        full = self.down1(pixels)
        half = self.down2(full)
        x = self.down4(half)
        for index, project in enumerate(self.project):
            x = x + resized_like(project(maps[index]), x)
        return self.up1(self.up2(x + self.mix(x), half), full)


class _Up(nn.Module):
    def __init__(self, in_chans: int, chans: int, dd: FactoryKwargs) -> None:
        super().__init__()
        self.narrow = nn.Conv2d(in_chans, chans, 1, **dd)
        self.refine = _convolution(chans, chans, dd)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        x = resized_like(self.narrow(x), skip)
        return x + self.refine(x + skip)


def resized_like(x: Tensor, other: Tensor) -> Tensor:
    return F.interpolate(x, [other.shape[2], other.shape[3]], mode="bilinear")


def _projection(patch_dim: int, chans: int, dd: FactoryKwargs) -> nn.Sequential:
    standardise = nn.BatchNorm2d(patch_dim, affine=False, **dd)
    return nn.Sequential(standardise, nn.Dropout(_FEATURE_DROPOUT), nn.Conv2d(patch_dim, chans, 1, **dd))


def _convolution(in_chans: int, chans: int, dd: FactoryKwargs, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    """With a stride of 2, a kernel of 4 keeps each output centred on its inputs."""
    convolution = nn.Conv2d(in_chans, chans, 2 + stride, stride, padding=dilation, dilation=dilation, bias=False, **dd)
    return nn.Sequential(convolution, nn.BatchNorm2d(chans, **dd), nn.ReLU())
