"""The formula: softmax(scale rotate(q) rotate(k)^T + bias) v.

`qkv` is (sequences, tokens, 3, heads, head_dim). q, k, v and the output are (sequences, tokens, heads, head_dim).
A bias broadcasts to (sequences, heads, queries, keys), and leaves every query at least one finite entry.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layout.layout import Layout
from ..system.modes import current_mode, leaf
from .bias import Position, dense_bias, prefix_bias, sequence_bias, without_groups
from .gather import as_groups, as_heads, bias_of_heads, gather_keys, into_tiles, out_of_tiles


def rotate_pairs(qkv: Tensor, angles: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """q and k, each pair of adjacent channels rotated by its angle, and v as it is."""
    q, k, v = qkv.unbind(2)
    if angles is None:
        return q, k, v
    cos, sin = angles.cos(), angles.sin()  # (sequences or 1, tokens, heads or 1, head_dim / 2)
    return _rotate(q, cos, sin), _rotate(k, cos, sin), v


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x[..., 0::2], x[..., 1::2]
    return torch.stack((a * cos - b * sin, a * sin + b * cos), dim=-1).flatten(3).to(x.dtype)


@leaf
def attention_logits(qkv: Tensor, position: Position, layout: Layout, scale: float) -> Tensor:
    """The formula up to the softmax: (sequences, heads, queries, keys). The layout must have no tiles."""
    q, k, _ = rotate_pairs(qkv, position.angles)
    return _logits(q, k, sequence_bias(position, layout, q.dtype), scale)


def _logits(q: Tensor, k: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    products = (q * scale).transpose(1, 2) @ k.permute(0, 2, 3, 1)
    return products if bias is None else products + bias


def weighted_sum(weights: Tensor, v: Tensor) -> Tensor:
    return (weights.to(v.dtype) @ v.transpose(1, 2)).transpose(1, 2)


def attention(qkv: Tensor, position: Position, layout: Layout, scale: float, dropout: float, use_sdpa: bool) -> Tensor:
    """The whole formula. With tiles, the patches take one call, and the prefix tokens, which see all, another."""
    q, k, v = rotate_pairs(qkv, position.angles)
    bias = dense_bias(position, layout, q.dtype)
    if layout.tiles is None:
        return _call(q, k, v, without_groups(bias), scale, dropout, use_sdpa)

    tile_q, tile_k, tile_v, tile_bias = tiles_as_heads(q, k, v, bias, layout)
    patches = heads_as_patches(_call(tile_q, tile_k, tile_v, tile_bias, scale, dropout, use_sdpa), layout, q.shape[2])
    if layout.num_prefix == 0:
        return patches
    prefix = _call(q[:, : layout.num_prefix], k, v, prefix_bias(position, layout, q.dtype), scale, dropout, use_sdpa)
    return torch.cat((prefix, patches), dim=1)


def tiles_as_heads(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, layout: Layout
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """q, k, v and the bias for one call in which each tile has heads of its own, so that all images share the bias."""
    tiles = layout.tiles
    assert tiles is not None
    q = into_tiles(q, layout)  # (images, tiles, heads, slots, head_dim), as k and v become
    k = gather_keys(k, tiles.key_of_slot)
    v = gather_keys(v, tiles.key_of_slot)
    return as_heads(q), as_heads(k), as_heads(v), bias_of_heads(bias, q)


def heads_as_patches(y: Tensor, layout: Layout, heads: int) -> Tensor:
    """From the output of that call, (images, patches, heads, head_dim)."""
    tiles = layout.tiles
    assert tiles is not None
    return out_of_tiles(as_groups(y, tiles.query_coords.shape[1], heads), layout)


def math_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, dropout: float) -> Tensor:
    weights = _logits(q, k, bias, scale).softmax(dim=-1)
    return weighted_sum(F.dropout(weights, dropout, training=dropout > 0), v)


def sdpa(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, dropout: float) -> Tensor:
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return F.scaled_dot_product_attention(q, k, v, attn_mask=bias, dropout_p=dropout, scale=scale).transpose(1, 2)


def _call(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, dropout: float, use_sdpa: bool) -> Tensor:
    if not use_sdpa:
        return math_attention(q, k, v, bias, scale, dropout)
    y = sdpa(q, k, v, bias, scale, dropout)
    # Whether the bias trains decides SDPA's kernel, and so its strides. The ONNX exporter's passes disagree on that.
    if bias is not None and bias.requires_grad and current_mode() == "export" and not torch.jit.is_tracing():
        return y.clone(memory_format=torch.contiguous_format)
    return y
