"""Attention with position: the formula, and the same function by the path that `paths.choose` picks.

`qkv` is (sequences, tokens, 3, heads, head_dim), and the result is (sequences, tokens, heads, head_dim).
"""

from functools import partial

import torch
from torch import Tensor

from . import kernels
from .bias import prefix_bias, whole_bias
from .gather import gather_keys, into_tiles, out_of_tiles
from .layout import Layout, overlapping_keys
from .modes import leaf
from .parts import attend_in_parts
from .paths import CUDA_GRID_LIMIT, Path, choose, observe
from .position import Position
from .rotation import rotate, rotate_pairs


@leaf
def attention_logits(qkv: Tensor, position: Position, layout: Layout, scale: float) -> Tensor:
    """The formula, up to the softmax: (sequences, heads, queries, keys). The layout must have no tiles."""
    q, k, _ = rotate_pairs(qkv, position.angles)
    return kernels.logits(q, k, _sequence_bias(q, position, layout, False), scale)


@leaf
def attend(qkv: Tensor, position: Position, layout: Layout, scale: float, drop: float) -> Tensor:
    """The values, weighted by the softmax of `attention_logits` after dropout at the rate `drop`."""
    angles = position.angles
    if torch.jit.is_scripting():
        q, k, v = rotate_pairs(qkv, angles)
        return _attend(q, k, v, position, layout, scale, drop, Path("reference", "sdpa"))

    path = choose(observe(qkv, position, layout, drop))
    if angles is None or path.rotation == "reference":
        q, k, v = rotate_pairs(qkv, angles)
        if angles is not None and v.requires_grad and not torch.jit.is_tracing():
            v = v.clone()  # a view would keep the unrotated q and k
    else:
        q, k, v = rotate(qkv, angles, path.rotation)
    y = _attend(q, k, v, position, layout, scale, drop, path)
    if path.adds_second_order:
        formula = None if drop else partial(_formula, layout, scale)
        y = kernels.SecondOrder.apply(y, formula, q, k, v, position.table, position.lines, position.pairs)
    return y


def _attend(
    q: Tensor, k: Tensor, v: Tensor, position: Position, layout: Layout, scale: float, drop: float, path: Path
) -> Tensor:
    """One call for whole sequences. Otherwise the patches take one, in their groups, and the prefix tokens another."""
    keys, num_prefix = overlapping_keys(layout), layout.num_prefix
    if keys is None and path.budget == 0:
        return _call(q, k, v, _sequence_bias(q, position, layout, path.per_image), scale, drop, path)

    # From here on, tensors are (sequences, groups, heads, slots, head_dim).
    queries = q[:, None, num_prefix:].transpose(2, 3) if keys is None else into_tiles(q, layout)
    if not torch.jit.is_scripting() and path.budget > 0:
        y = attend_in_parts(queries, k, v, position, layout, scale, drop, path)
    else:
        assert keys is not None
        tile_k = kernels.as_heads(gather_keys(k, keys.token_of_slot))
        tile_v = kernels.as_heads(gather_keys(v, keys.token_of_slot))
        bias = kernels.bias_of_heads(whole_bias(position, layout, q.dtype), queries)
        y = kernels.as_groups(_call(kernels.as_heads(queries), tile_k, tile_v, bias, scale, drop, path), queries)
    y = kernels.as_heads(y) if keys is None else out_of_tiles(y, layout)
    if num_prefix == 0:
        return y
    bias = prefix_bias(position, layout, q.dtype)
    if path.budget > 0 and bias is not None and bias.requires_grad:  # parts need no kernel that can train it
        path = Path(path.rotation, "float32")
    return torch.cat((_call(q[:, :num_prefix], k, v, bias, scale, drop, path), y), dim=1)


def _sequence_bias(q: Tensor, position: Position, layout: Layout, per_image: bool) -> Tensor | None:
    """4-D. One that holds the mask of an image's windows is repeated for the batch, unless it is used `per_image`."""
    windows, mask = layout.windows, layout.mask
    if windows is not None and mask is not None and position.lines is not None:  # each image has its own already
        position, windows = Position(None, None, position.lines, mask.repeat(windows.images, 1, 1, 1)), None
    bias = whole_bias(position, layout, q.dtype)
    if bias is None:
        return None
    bias = bias.flatten(1, 2)
    return bias if windows is None or mask is None or per_image else bias.repeat(windows.images, 1, 1, 1)


def _call(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, drop: float, path: Path) -> Tensor:
    if not torch.jit.is_scripting():
        if path.per_image or path.splits_batch:
            return _call_in_batches(q, k, v, bias, scale, drop, path)
    return kernels.run(path.kernel, q, k, v, bias, scale, drop)


def _call_in_batches(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, drop: float, path: Path
) -> Tensor:
    size = len(bias) if path.per_image and bias is not None else CUDA_GRID_LIMIT
    qs, ks, vs = (t.split(size) for t in (q, k, v))
    biases = [bias] * len(qs) if bias is None or len(bias) in (1, size) else bias.split(size)
    return torch.cat([kernels.run(path.kernel, *batch, scale, drop) for batch in zip(qs, ks, vs, biases, strict=True)])


def _formula(layout: Layout, scale: float, q: Tensor, k: Tensor, v: Tensor, *terms: Tensor | None) -> Tensor:
    return _attend(q, k, v, Position(None, *terms), layout, scale, 0.0, Path("reference", "float32"))
