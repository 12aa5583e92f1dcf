"""Teach a student not to tell where a patch lies, which it could otherwise work out from the image's edges."""

import random

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from timm_rope_vit.distillation.outputs import outputs_of
from timm_rope_vit.models.backbone import Backbone

_SHRINKINGS = (1, 2, 4)
_SCRAP_SHARES = (0.09, 0.125, 0.2)  # of a crop's side
_RIDGE, _WEIGHT = 1e-2, 0.05
_COVARIANCE_RATE, _CORRELATION_RATE = 0.03, 0.15


class PositionPenalty:
    """The variance of a patch's row and column that a linear probe explains. The probe follows the recent images."""

    def __init__(self) -> None:
        self.images = 0
        self.covariance = self.correlation = torch.zeros(())

    def __call__(self, patches: Tensor) -> Tensor:
        """(rows, columns, width), of an image whose content says nothing of position."""
        places = torch.cartesian_prod(*(torch.arange(side).to(patches) for side in patches.shape[:2]))
        places = (places - places.mean(dim=0)) / places.std(dim=0)
        features = (patches - patches.mean(dim=(0, 1))).flatten(0, 1)
        correlation = features.T @ places / len(places)  # (width, 2)
        with torch.no_grad():
            self.images += 1
            self.covariance = self._running(self.covariance, features.T @ features / len(places), _COVARIANCE_RATE)
            self.correlation = self._running(self.correlation, correlation, _CORRELATION_RATE)
            ridge = _RIDGE * torch.eye(len(correlation), device=patches.device)
            probe = torch.linalg.solve(self.covariance + ridge, self.correlation)
        return (probe * correlation).sum()

    def of_step(self, student: Backbone, crop: Tensor, step: int) -> Tensor:
        (patches,) = outputs_of(student, texture_like(crop, step)[None]).patches
        return _WEIGHT * self(patches.movedim(0, -1))

    def _running(self, mean: Tensor, value: Tensor, rate: float) -> Tensor:
        return mean + max(rate, 1 / self.images) * (value - mean)


def texture_like(crop: Tensor, seed: int) -> Tensor:
    """(channels, height, width) -> an image of twice those sides, which looks alike everywhere."""
    draw, size = random.Random(seed), [2 * side for side in crop.shape[1:]]
    sample = F.avg_pool2d(crop, draw.choice(_SHRINKINGS))
    if draw.random() < 0.5:
        return _mosaic(sample, size, round(draw.choice(_SCRAP_SHARES) * min(crop.shape[1:])), draw)
    return _noise_with_spectrum(sample, size, torch.Generator().manual_seed(seed))


def _mosaic(sample: Tensor, size: list[int], side: int, draw: random.Random) -> Tensor:
    rows, columns = (-(-length // side) for length in size)
    scraps = sample.unfold(1, side, 1).unfold(2, side, 1)  # (channels, top, left, side, side)
    tops, lefts = (draw.choices(range(count), k=rows * columns) for count in scraps.shape[1:3])
    mosaic = rearrange(scraps[:, tops, lefts], "c (row column) h w -> c (row h) (column w)", row=rows)
    return mosaic[:, : size[0], : size[1]]


def _noise_with_spectrum(sample: Tensor, size: list[int], generator: torch.Generator) -> Tensor:
    mean = sample.mean(dim=(1, 2), keepdim=True)
    window = torch.outer(*(torch.hann_window(side) for side in sample.shape[1:])).to(sample)
    white = torch.randn(size, generator=generator).to(sample)
    noise = torch.fft.irfft2(torch.fft.rfft2((sample - mean) * window, size) * torch.fft.rfft2(white), size)
    return mean + noise * (sample - mean).std() / noise.std().clamp(min=1e-6)
