"""Compare a converted model with its source on a random input."""

import torch
from timm.layers import get_device_dtype
from torch import Tensor, nn

from ..formats.notes import Cfg
from ..hub.inputs import input_shape
from ..models.backbone import Backbone
from ..models.timm_api import evaluating
from .channels import as_source_input
from .from_transformers import is_transformers_model, outputs_to_compare

_TOLERANCE = 2e-4


def verify(source: nn.Module, converted: Backbone, source_cfg: Cfg, is_inflated: bool) -> None:
    """Catch what reading the modules cannot see, such as a patched `forward` or a hook."""
    shape = converted.pretrained_cfg["input_size"] if is_inflated else input_shape(converted)
    images = torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))
    placement = get_device_dtype(source)
    ours, theirs = images.to(**placement), as_source_input(images, converted.pretrained_cfg, source_cfg).to(**placement)
    if is_inflated:
        ours = ours[:, :, None].repeat(1, 1, converted.patch_embed.patch_size[0], 1, 1)  # a still clip
    with torch.no_grad(), torch.autocast(ours.device.type, enabled=False), evaluating(source), evaluating(converted):
        if is_transformers_model(source):
            expected, actual = outputs_to_compare(source, theirs, converted, ours)
        else:
            expected, actual = source(theirs), converted(ours)
    expected, actual = expected.squeeze(), actual.squeeze()  # a still clip's map has a depth of one
    if error := excess_error(expected, actual, precision_on(ours.device, ours.dtype)):
        raise ValueError(
            f"The converted model differs from the source by {error:.2g}, so the source does something that its "
            "modules do not show. Remove its hooks and patches, and convert it in float32."
        )


def precision_on(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """A dtype that rounds as much as `dtype` may on this device. A GPU's TF32 keeps only the ten bits of float16."""
    return torch.float16 if dtype == torch.float32 and device.type in ("cuda", "xpu") else dtype


def excess_error(expected: Tensor, actual: Tensor, dtype: torch.dtype = torch.float32) -> float:
    """The largest difference, or zero if rounding in `dtype` explains it."""
    if actual.shape != expected.shape:
        return float("inf")
    error = (actual.float() - expected.float()).abs().max().item()
    tolerance = max(_TOLERANCE, 16 * torch.finfo(dtype).eps) * max(1.0, expected.abs().max().item())
    return 0.0 if error <= tolerance else error


def other_size(model: Backbone) -> tuple[int, int, int]:
    """An input at which every rule for other sizes shows: lower than the trained one, and wider than any window."""
    (channels, height, width), (tall, wide) = model.pretrained_cfg["input_size"], model.patch_embed.patch_size
    if window := getattr(model, "window_size", None):  # a ViT's
        width = max(width, window[1] * wide)
    overhang = 1 if model.patch_embed.pad else 0  # a partial patch, where the model completes one
    return channels, (height // tall // 2 + 1) * tall, (width // wide + 3) * wide + overhang
