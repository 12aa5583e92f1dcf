"""Start a new RoPE where it does what a fitted bias table does, and spares what the heads compare.

A head's logits do not change if q is multiplied by a matrix and k by its inverse transpose. So its most telling
directions can move to the pairs that turn slowest. Constants in the fastest pairs then add a wave each to the logits,
and a few waves come near the table.
"""

from contextlib import ExitStack
from functools import partial
from typing import cast

import torch
from torch import Tensor

from ..layers.attention import Attention
from ..layers.rope import Rope, axial_frequencies
from ..layout.grid import grid_offsets
from ..models.backbone import Backbone, blocks_in
from .student import new_student
from .table_fit import fit_tables, tables_of

_THETA = 100.0  # of mixed RoPE's start; its own 10 leaves no pair slow
_WAVE_SHARE = 0.25  # of the pairs
_FOCUS = 0.7  # the fit counts an offset by its attention to this power
_RIDGE = 3e-3


@torch.no_grad()
def fit_rope(student: Backbone, teacher: Backbone, images: Tensor) -> None:
    """Each block is fitted on the outputs of the fitted ones before it."""
    grid, with_tables = list(student.patch_embed.grid_size), new_student(teacher, {})
    fit_tables(with_tables, teacher, images)

    def fit(table: Tensor, attn: Attention, inputs: tuple[Tensor]) -> None:
        rope = cast(Rope, attn.rope)
        if isinstance(rope.freqs, torch.nn.Parameter):
            rope.freqs.copy_(axial_frequencies(attn.head_dim, _THETA, rope.axes))
        freqs = rope.freqs[:, 0].flip(0)  # (y and x, pairs)
        slowest_first = freqs.norm(dim=0).argsort(stable=True)
        _sort_channels(attn, inputs[0], slowest_first)
        fastest = slowest_first[-2 * max(1, round(_WAVE_SHARE * len(slowest_first) / 2)) :]
        _add_waves(attn, fastest, _amplitudes(table, freqs[:, fastest], grid) / attn.scale)

    with ExitStack() as hooks:
        for block, guide in zip(blocks_in(student), tables_of(with_tables), strict=True):
            hooks.enter_context(block.attn.register_forward_pre_hook(partial(fit, guide.table)))
        student.forward_features(images[:, : student.in_chans])


def _sort_channels(attn: Attention, x: Tensor, pairs: Tensor) -> None:
    """Give these pairs, in order, the directions by their share of the logits on the tokens `x`."""
    heads = (3, attn.num_heads, attn.head_dim)
    weight, bias = attn.qkv.weight.unflatten(0, heads), attn.qkv.bias.unflatten(0, heads)
    q, k, _ = attn.qkv(x).flatten(0, 1).unflatten(1, heads).permute(1, 2, 0, 3)  # each (heads, tokens, head_dim)
    shared = k.mean(dim=1, keepdim=True)  # a softmax ignores it, but not once it turns
    bias[1] -= shared[:, 0]
    root_q, root_k = _root_of_moments(q), _root_of_moments(k - shared)
    left, strengths, right = torch.linalg.svd(root_q.mT @ root_k)
    direction_of_channel = torch.stack((2 * pairs, 2 * pairs + 1), dim=1).flatten().argsort()
    for part, (directions, root) in enumerate(((left.mT, root_q), (right, root_k))):
        change = (strengths.sqrt()[:, :, None] * directions @ root.inverse()).to(weight)[:, direction_of_channel]
        weight[part] = change @ weight[part]
        bias[part] = (change @ bias[part, :, :, None])[:, :, 0]


def _root_of_moments(x: Tensor) -> Tensor:
    """(heads, tokens, dim) -> (heads, dim, dim), in float64 on the CPU, since not every device has that."""
    x = x.cpu().double()
    return torch.linalg.cholesky(x.mT @ x / x.shape[1] + 1e-6 * torch.eye(x.shape[2]))


def _amplitudes(table: Tensor, freqs: Tensor, grid: list[int]) -> Tensor:
    """Weighted least squares of the tables on the waves: (heads, pairs, 2), for the cosine and minus the sine."""
    offsets, values = grid_offsets(grid, table.device), table.flatten(1)
    angles = offsets.float() @ freqs
    waves = torch.stack((angles.cos(), -angles.sin()), dim=2).flatten(1)  # (offsets, 2 pairs)
    occurrences = (offsets.new_tensor(grid) - offsets.abs()).prod(dim=1)
    weights = (_FOCUS * values + occurrences.log()).softmax(dim=1)  # (heads, offsets)
    waves = waves - (weights @ waves)[:, None]  # a constant is free
    weighted = weights[:, None] * waves.mT
    ridge = _RIDGE * torch.eye(waves.shape[2], device=table.device)
    return torch.linalg.solve(weighted @ waves + ridge, weighted @ values[:, :, None]).view(len(table), -1, 2)


def _add_waves(attn: Attention, pairs: Tensor, amplitudes: Tensor) -> None:
    """q = (a, b) / n and k = (n, 0) add a cos - b sin of the angle between them. This n makes both as short."""
    q_bias, k_bias, _ = attn.qkv.bias.view(3, attn.num_heads, -1, 2)
    length = amplitudes.norm(dim=2, keepdim=True).sqrt().clamp(min=1e-6)
    q_bias[:, pairs] += amplitudes / length
    k_bias[:, pairs, :1] += length
