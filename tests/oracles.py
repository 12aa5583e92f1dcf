"""Attention written from the formulas, as float64 loops. Nothing here calls the package's operations."""

import itertools
import math

import torch
import torch.nn.functional as F


def axial_freqs(head_dim, theta, axes="xy"):
    freqs = torch.zeros(2, 1, head_dim // 2, dtype=torch.float64)
    first = "xy".index(axes[0])
    for t in range(head_dim // 4):
        freqs[first, 0, t] = freqs[1 - first, 0, head_dim // 4 + t] = theta ** (-4 * t / head_dim)
    return freqs


def turn(token, angle):
    """(heads, head_dim) by (heads or 1, head_dim / 2)."""
    channels = []
    for pair in range(angle.shape[-1]):
        a, b, cos, sin = token[:, 2 * pair], token[:, 2 * pair + 1], angle[:, pair].cos(), angle[:, pair].sin()
        channels += [a * cos - b * sin, a * sin + b * cos]
    return torch.stack(channels, dim=-1)


def attention(layer, x, places, allowed=lambda query, key: True):
    """One sample's output and weights. `places` holds each token's (y, x) or the like, or None for a prefix token."""
    q, k, v = F.linear(x, layer.qkv.weight, layer.qkv.bias).view(len(x), 3, layer.num_heads, -1).unbind(1)
    if layer.q_norm is not None:
        q, k = layer.q_norm(q), layer.k_norm(k)
    if layer.cosine is not None:
        factor = layer.cosine.logit_scale.exp().clamp(max=100)
        q, k = factor * q / q.norm(dim=-1, keepdim=True), k / k.norm(dim=-1, keepdim=True)
    unrotated = q
    if layer.rope is not None:
        angles = [p and sum(at * freqs for at, freqs in zip(p[::-1], layer.rope.freqs, strict=True)) for p in places]
        q, k = (
            torch.stack([t if angle is None else turn(t, angle) for t, angle in zip(ts, angles, strict=True)])
            for ts in (q, k)
        )
    masked = x.new_full((layer.num_heads,), -torch.inf)
    bias = [
        _bias(layer, unrotated[i], query, key) if allowed(query, key) else masked
        for i, query in enumerate(places)
        for key in places
    ]
    logits = torch.einsum("qhd,khd->hqk", q, k) * layer.scale + torch.stack(bias, 1).view(-1, len(x), len(x))
    weights = logits.softmax(dim=-1)
    return layer.proj(torch.einsum("hqk,khd->qhd", weights, v).flatten(1)), weights


def _bias(layer, q, query, key):
    bias = layer.rel_bias
    if bias is None or not (query and key):
        prefix = getattr(bias, "prefix", q.new_zeros(layer.num_heads, 3))
        return prefix[:, 0 if key else 1 if query else 2]
    offset = [a - b for a, b in zip(query, key, strict=True)]
    if hasattr(bias, "slopes"):
        return -q.new_tensor([8 ** (-h / (layer.num_heads - 1)) for h in range(layer.num_heads)]) * math.hypot(*offset)
    if hasattr(bias, "mlp"):  # in mode "cr"
        return bias.mlp(q.new_tensor([math.copysign(math.log(1 + abs(d)), d) for d in offset]))
    at = tuple(d + side - 1 for d, side in zip(offset, bias.grid, strict=True))
    return bias.table.movedim(0, -1)[at] if hasattr(bias, "table") else q @ (bias.rows[at[0]] + bias.columns[at[1]])


def places_of(grid, num_prefix=0):
    return [None] * num_prefix + list(itertools.product(*map(range, grid)))


def grid_places(height, width, num_prefix=0):
    return places_of((height, width), num_prefix)


def window_attention(layer, x, window, shifted):
    """Dense attention over a (*sides, dim) map, masked to the shifted windows; it knows no padding."""
    size = x.shape[:-1]
    shift = [w // 2 if shifted and side > w else 0 for side, w in zip(size, window, strict=True)]

    def same_window(query, key):
        return all((query[i] - shift[i]) // span == (key[i] - shift[i]) // span for i, span in enumerate(window))

    output, weights = attention(layer, x.flatten(0, -2), places_of(size), same_window)
    return output.view(x.shape), weights


def within_reach(grid, window):
    """Whether a query sees a key in a ViT's overlapping windows."""

    def start(at, side, span):
        tile = math.ceil(span / 2)
        first = at - at % tile - (span - tile) // 2
        return max(0, min(first, side - span))

    def allowed(query, key):
        return not (query and key) or all(0 <= key[i] - start(query[i], grid[i], w) < w for i, w in enumerate(window))

    return allowed
