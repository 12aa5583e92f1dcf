"""Give a model's stem another number of input channels."""

import statistics
from dataclasses import replace

import torch.nn.functional as F

from ..formats.tensors import STEM
from ..models.limits import check_ranges
from .description import Description


def with_channels(source: Description, channels: int) -> Description:
    """New bands follow the source's own and start with no weight. One band stands for the same value in all."""
    check_ranges({"in_chans": channels})
    kernel, caveats = source.state[STEM], [source.caveat] if source.caveat else []
    own = kernel.shape[1]
    if channels == 1:
        kernel = kernel.sum(dim=1, keepdim=True)
    else:
        kernel = F.pad(kernel.movedim(1, -1), (0, channels - own)).movedim(-1, 1)  # a negative amount drops bands
    if 1 < channels < own:
        caveats.append(f"in_chans={channels} drops the last of the source's {own} channels")

    cfg = {key: value for key, value in source.cfg.items() if key != "test_input_size"}
    cfg["input_size"] = (channels, *cfg["input_size"][1:])
    for key in {"mean", "std"} & cfg.keys():
        kept = tuple(cfg[key][:channels]) if channels > 1 else ()
        cfg[key] = kept + (statistics.fmean(cfg[key]),) * (channels - len(kept))
    args, state = source.args | {"in_chans": channels}, source.state | {STEM: kernel}
    return replace(source, args=args, state=state, cfg=cfg, caveat=". ".join(caveats) or None)
