"""Give a model's stem another number of input channels."""

import math
import statistics
from dataclasses import replace

import torch
import torch.nn.functional as F
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor

from ..formats.notes import Cfg
from ..formats.tensors import STEM, divides
from ..layers.checks import as_size
from ..layers.saved_sizes import size_buffer
from ..models.limits import check_ranges
from .description import Description

_STEM_BIAS = "patch_embed.proj.bias"
_DEFAULT_STATISTICS = {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}


def with_channels(source: Description, channels: int) -> Description:
    """New bands follow the source's own and start with no weight. One band stands for the same pixel value in all."""
    check_ranges({"in_chans": channels})
    if source.args.get("pixel_head_chans"):
        raise ValueError("A segmenter keeps its channels. Run `timm-rope-vit fit` on images that have the new ones.")
    cfg = {key: value for key, value in source.cfg.items() if key != "test_input_size"}
    cfg["input_size"] = (channels, *cfg["input_size"][1:])
    for key in _DEFAULT_STATISTICS:
        own = _per_channel(source.cfg, key)
        kept = own[:channels] if channels > 1 else ()
        cfg[key] = kept + (statistics.mean(own),) * (channels - len(kept))
    changed = replace(source, args=source.args | {"in_chans": channels}, cfg=cfg)
    if channels == 1:
        return _for_grey(changed, source.cfg)

    kernel = source.state[STEM]
    added = channels - kernel.shape[1]
    padded = F.pad(kernel.movedim(1, -1), (0, added)).movedim(-1, 1)  # a negative amount drops bands
    changed = replace(changed, state=source.state | {STEM: padded})
    if added < 0:
        return changed.with_caveat(f"in_chans={channels} drops the last of the source's {kernel.shape[1]} channels")
    return changed


def as_source_input(images: Tensor, cfg: Cfg, source_cfg: Cfg) -> Tensor:
    """What the source's preprocessing makes of the pixels that the preprocessing in `cfg` made `images` of."""
    channels = source_cfg["input_size"][0]
    if images.shape[1] >= channels:
        return images[:, :channels]
    gain, offset = _from_grey(cfg, source_cfg)
    return (images.movedim(1, -1) * gain + offset).movedim(-1, 1)


def _for_grey(model: Description, source_cfg: Cfg) -> Description:
    """Fold the source's mean and std, which may differ by channel, into a stem that still has all its channels."""
    kernel = model.state[STEM]
    gain, offset = _from_grey(model.cfg, source_cfg)
    channels_last = kernel.movedim(1, -1).to(torch.promote_types(kernel.dtype, torch.float32))  # (dim, *patch, c)
    grey_kernel = (channels_last * gain.to(channels_last)).sum(dim=-1)[:, None]
    model = replace(model, state=model.state | {STEM: grey_kernel.to(kernel.dtype)})
    if not offset.any():
        return model
    shift = (channels_last * offset.to(channels_last)).flatten(1).sum(dim=1)
    model = _with_shifted_patches(model, shift.to(kernel.dtype))
    if model.args.get("dynamic_img_pad", True) and not divides(
        (kernel.shape[-2], kernel.shape[-1]), model.cfg["input_size"][1:]
    ):
        return model.with_caveat("At this size the source pads its last patches with its mean, which is no grey")
    return model


def _with_shifted_patches(model: Description, shift: Tensor) -> Description:
    """Add a vector to every patch's token. CLIP's stem has no bias, so there the absolute embedding holds it."""
    for key in (_STEM_BIAS, "pos_embed"):
        if key in model.state:
            return replace(model, state=model.state | {key: model.state[key] + shift})
    patch = model.state[STEM].shape[2:]
    sides = zip(as_size("img_size", model.args["img_size"], len(patch)), patch, strict=True)
    rounded = math.ceil if model.args.get("dynamic_img_pad", True) else math.floor
    grid = [rounded(side / step) for side, step in sides]
    embedding = {"pos_embed": shift.expand(1, math.prod(grid), -1), "pos_embed_grid": size_buffer(grid)}
    return replace(model, args=model.args | {"abs_pos": True}, state=model.state | embedding)


def _from_grey(cfg: Cfg, source_cfg: Cfg) -> tuple[Tensor, Tensor]:
    """For each of the source's channels, the gain and offset from a normalised grey pixel to its own value."""
    (mean,), (std,) = cfg["mean"], cfg["std"]
    source_mean, source_std = (torch.tensor(_per_channel(source_cfg, key), device="cpu") for key in ("mean", "std"))
    return std / source_std, (mean - source_mean) / source_std


def _per_channel(cfg: Cfg, key: str) -> tuple[float, ...]:
    """As timm reads a mean or a std: values that do not match the channels are averaged."""
    values, channels = tuple(cfg.get(key) or _DEFAULT_STATISTICS[key]), cfg["input_size"][0]
    return values if len(values) == channels else (statistics.mean(values),) * channels
