"""A segmenter's decoder, which sharpens a ViT's patch features with the pixels under them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layers.checks import Device, FactoryKwargs

_DILATIONS = (1, 2, 4)
_FEATURE_DROPOUT = 0.2
REACH = 2 * (sum(_DILATIONS) + 2)  # the pixels on each side that a logit depends on, besides the patches there


class PixelHead(nn.Module):
    """Patch features and pixels -> features at half the pixels' resolution.

    In eval mode every layer is local, so a band of an image can be decoded by itself. No layer depends on the
    classes, so timm can replace the classifier as it does any other.
    """

    def __init__(
        self, in_chans: int, patch_dim: int, chans: int, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        dd: FactoryKwargs = {"device": device, "dtype": dtype}
        self.project = nn.Sequential(
            nn.BatchNorm2d(patch_dim, affine=False, **dd),
            nn.Dropout(_FEATURE_DROPOUT),
            nn.Conv2d(patch_dim, chans, 1, **dd),
        )
        self.stem = _normalised(nn.Conv2d(in_chans, chans, 4, stride=2, padding=1, bias=False, **dd), dd)
        self.refine = nn.Sequential(
            *(
                _normalised(nn.Conv2d(chans, chans, 3, padding=step, dilation=step, bias=False, **dd), dd)
                for step in _DILATIONS
            )
        )

    def forward(self, patches: Tensor, pixels: Tensor) -> Tensor:
        """(batch, patch_dim, rows, columns), and the pixels of exactly those patches."""
        fine = self.stem(pixels)
        coarse = F.interpolate(self.project(patches), fine.shape[2:], mode="bilinear")
        return coarse + self.refine(coarse + fine)


def _normalised(convolution: nn.Conv2d, dd: FactoryKwargs) -> nn.Sequential:
    return nn.Sequential(convolution, nn.BatchNorm2d(convolution.out_channels, **dd), nn.ReLU())
