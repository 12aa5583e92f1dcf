"""Attention with position: the formula, and the same function by the path that `paths.choose` picks.

q, k, v and the result are (sequences, tokens, heads, head_dim). Each position term may be None:

- `angles`, (sequences or 1, patches, heads or 1, head_dim / 2), turn the channel pairs of q and k.
- `table`, (heads or 1, 2 height - 1, 2 width - 1), holds a bias for each offset, query minus key.
- `prefix`, (heads or 1, 3), holds the bias of a prefix token as query, as key, and with another one.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from . import kernels
from .backend import selected
from .blockwise import attend_in_blocks
from .grid import offset_index
from .layout import Layout
from .modes import current_mode
from .paths import CUDA_GRID_LIMIT, Facts, Path, choose
from .rotation import rotate, rotate_pairs


def attention_logits(
    q: Tensor,
    k: Tensor,
    angles: Tensor | None,
    table: Tensor | None,
    prefix: Tensor | None,
    layout: Layout,
    scale: float,
) -> Tensor:
    """The formula, up to the softmax: (sequences, heads, queries, keys)."""
    q, k = _rotated(q, k, angles, layout)
    return kernels.logits(q, k, _bias(table, prefix, layout.mask, layout, q.dtype), scale)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    angles: Tensor | None,
    table: Tensor | None,
    prefix: Tensor | None,
    layout: Layout,
    scale: float,
    dropout: float,
) -> Tensor:
    """The values, weighted by the softmax of `attention_logits`."""
    if torch.jit.is_scripting():
        q, k = _rotated(q, k, angles, layout)
        return kernels.sdpa(q, k, v, _bias(table, prefix, layout.mask, layout, q.dtype), scale, dropout)
    else:
        path = choose(_facts(q, k, v, angles, table, prefix, layout, dropout))
        if angles is None or path.rotation == "reference":
            q, k = _rotated(q, k, angles, layout)
        else:
            q, k = rotate(q, k, _with_prefix(angles, layout), path.rotation)
        if angles is not None and v.requires_grad:
            v = v.clone()  # as a view, it would keep the unrotated q and k alive until the backward pass
        return _attend_rotated(path, q, k, v, table, prefix, layout, scale, dropout)


def _rotated(q: Tensor, k: Tensor, angles: Tensor | None, layout: Layout) -> tuple[Tensor, Tensor]:
    if angles is None:
        return q, k
    return rotate_pairs(q, k, _with_prefix(angles, layout))


def _with_prefix(angles: Tensor, layout: Layout) -> Tensor:
    """An angle of zero leaves the prefix tokens as they are."""
    return F.pad(angles, (0, 0, 0, 0, layout.num_prefix, 0)) if layout.num_prefix > 0 else angles


def _bias(
    table: Tensor | None, prefix: Tensor | None, mask: Tensor | None, layout: Layout, dtype: torch.dtype
) -> Tensor | None:
    """All that is added to the logits, in their dtype: SDPA misreads a float32 mask beside float64 inputs."""
    if table is None:
        return None if mask is None else mask.to(dtype)
    index = layout.offsets
    if index is None:
        index = offset_index(layout.coords, layout.grid, layout.num_prefix)
    heads = table.shape[0]
    values = torch.cat((_prefix_or_zeros(prefix, table), table.flatten(1)), dim=1)
    bias = values.gather(1, index.flatten().expand(heads, -1)).view([heads] + list(index.shape)).transpose(0, 1)
    return bias.to(dtype) if mask is None else bias.to(dtype) + mask.to(dtype)


def _prefix_or_zeros(prefix: Tensor | None, table: Tensor) -> Tensor:
    return table.new_zeros(table.shape[0], 3) if prefix is None else prefix.to(table.dtype)


def _facts(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    angles: Tensor | None,
    table: Tensor | None,
    prefix: Tensor | None,
    layout: Layout,
    dropout: float,
) -> Facts:
    def trains(*tensors: Tensor | None) -> bool:
        return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)

    return Facts(
        backend=selected.attention,
        rotation=selected.rotation,
        mode=current_mode(q, k, v, angles, table, prefix, layout.mask),
        device=q.device.type,
        is_16_bit=q.dtype.itemsize < 4,
        sequences=q.shape[0],
        tokens=q.shape[1],
        heads=q.shape[2],
        has_dropout=dropout > 0,
        bias_is_grid_table=table is not None and layout.is_whole and layout.mask is None,
        trains_qkv=trains(q, k, v, angles),
        trains_bias=trains(table, prefix, layout.mask),
    )


def _attend_rotated(
    path: Path,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor | None,
    prefix: Tensor | None,
    layout: Layout,
    scale: float,
    dropout: float,
) -> Tensor:
    kernel = kernels.KERNELS[path.kernel]
    bias = None if path.in_blocks else _bias(table, prefix, layout.mask, layout, q.dtype)
    if path.in_blocks and table is not None:
        y = attend_in_blocks(q, k, v, table, _prefix_or_zeros(prefix, table), scale, dropout, path.kernel)
    elif path.splits_batch:
        parts = [slice(start, start + CUDA_GRID_LIMIT) for start in range(0, len(q), CUDA_GRID_LIMIT)]
        biases = [bias if bias is None or len(bias) == 1 else bias[part] for part in parts]
        y = torch.cat([kernel(q[p], k[p], v[p], b, scale, dropout) for p, b in zip(parts, biases, strict=True)])
    else:
        y = kernel(q, k, v, bias, scale, dropout)
    if not path.adds_second_order:
        return y

    def formula(q: Tensor, k: Tensor, v: Tensor, *terms: Tensor | None) -> Tensor:
        table, prefix, mask = terms
        return kernels.float32(q, k, v, _bias(table, prefix, mask, layout, q.dtype), scale, 0.0)

    terms = (table, prefix, None) if path.in_blocks else (None, None, bias)
    return kernels.SecondOrder.apply(y, None if dropout else formula, q, k, v, *terms)
