"""Compare a converted model with its source on a random input."""

from typing import Any

import torch
from timm.layers import get_device_dtype
from torch import nn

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
    expected, actual = expected.squeeze().float(), actual.squeeze().float()  # a still clip's map has a depth of one
    tolerance = max(_TOLERANCE, 16 * torch.finfo(theirs.dtype).eps) * max(1.0, expected.abs().max().item())
    error = (actual - expected).abs().max().item() if actual.shape == expected.shape else float("inf")
    if not error <= tolerance:
        raise ValueError(
            f"The converted model differs from the source by {error:.2g}, so the source does something that its "
            "modules do not show. Remove its hooks and patches, and convert it in float32."
        )
