"""Compare a converted model with its source on a random input."""

from typing import Any

import torch
from timm.layers import get_device_dtype
from torch import Tensor, nn

from ..models.evaluating import evaluating
from .from_transformers import is_transformers_model, outputs_to_compare

_TOLERANCE = 2e-4


def verify(source: nn.Module, converted: Any, source_channels: int, is_inflated: bool) -> None:
    """Catch what reading the modules cannot see, such as a patched `forward` or a hook."""
    stem = converted.patch_embed
    shape = (1, converted.in_chans, *(stem.img_size[1:] if is_inflated else stem.img_size))
    ours = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(**get_device_dtype(source))
    theirs = ours[:, :source_channels].expand(-1, source_channels, *shape[2:])
    if is_inflated:
        ours = ours[:, :, None].repeat(1, 1, stem.patch_size[0], 1, 1)  # a still clip
    with torch.no_grad(), evaluating(source), evaluating(converted):
        if is_transformers_model(source):
            expected, actual = outputs_to_compare(source, theirs, converted, ours)
        else:
            expected, actual = source(theirs), converted(ours)
    expected, actual = expected.squeeze(), actual.squeeze()  # a still clip's map has a depth of one
    if error := excess_error(expected, actual, theirs.dtype):
        raise ValueError(
            f"The converted model differs from the source by {error:.2g}, so the source does something that its "
            "modules do not show. Remove its hooks and patches, and convert it in float32."
        )


def excess_error(expected: Tensor, actual: Tensor, dtype: torch.dtype = torch.float32) -> float:
    """The largest difference, or zero if rounding in `dtype` explains it."""
    if actual.shape != expected.shape:
        return float("inf")
    error = (actual.float() - expected.float()).abs().max().item()
    tolerance = max(_TOLERANCE, 16 * torch.finfo(dtype).eps) * max(1.0, expected.abs().max().item())
    return 0.0 if error <= tolerance else error


def other_size(model: Any) -> tuple[int, int, int]:
    """An input at which every rule for other sizes shows: lower than the trained one, and wider than any window."""
    (channels, height, width), (tall, wide) = model.pretrained_cfg["input_size"], model.patch_embed.patch_size
    if window := getattr(model, "window_size", None):  # a ViT's
        width = max(width, window[1] * wide)
    return channels, (height // tall // 2 + 1) * tall, (width // wide + 3) * wide
