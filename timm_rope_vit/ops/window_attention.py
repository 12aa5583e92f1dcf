"""Lay windows out for the attention kernels, so that one bias and mask serve the whole batch."""

import torch
from torch import Tensor

from .attention import attend
from .eager import allows_fast_paths, is_dynamic

_MIN_HEADS_PER_CALL = 32  # windows times heads, from which a CPU call per image beats copying q, k and v


def attend_in_windows(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, images: int, scale: float, dropout: float
) -> Tensor:
    """Attention whose bias repeats from image to image.

    q, k, v and the result are (images * windows, slots, heads, head_dim), and `bias` is
    (windows or 1, heads or 1, slots, slots).
    """
    batch, slots, heads, head_dim = q.shape
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if bias is None:
        return attend(q, k, v, None, scale, dropout).transpose(1, 2)
    windows = bias.shape[0]
    if is_dynamic(windows, slots):
        # Only here is the bias copied: folding a symbolic number of windows takes Inductor many minutes.
        return attend(q, k, v, bias.repeat(images, 1, 1, 1), scale, dropout).transpose(1, 2)
    if windows == 1 or images == 1:
        return attend(q, k, v, bias, scale, dropout).transpose(1, 2)
    if not torch.jit.is_scripting():
        if allows_fast_paths(q) and q.is_cpu and batch > 0 and windows * heads >= _MIN_HEADS_PER_CALL:
            parts = zip(q.split(windows), k.split(windows), v.split(windows), strict=True)
            return torch.cat([attend(*part, bias, scale, dropout).transpose(1, 2) for part in parts])
    # Windows join the heads, and the bias broadcasts over the images.
    q, k, v = [t.reshape(images, windows * heads, slots, head_dim) for t in (q, k, v)]
    y = attend(q, k, v, bias.expand(-1, heads, -1, -1).flatten(0, 1)[None], scale, dropout)
    return y.reshape(batch, heads, slots, head_dim).transpose(1, 2)
