"""Overlapping windows, SAM's term, the MLP bias and cosine attention, in every combination and on every path."""

import random

import oracles
import pytest
import torch
from support import gradients, sharpen
from torch.testing import assert_close

from timm_rope_vit import Attention, AxialRope, MixedRope, RelativeBias, set_attention_backend
from timm_rope_vit.layers.bias import DecomposedBias, MlpBias
from timm_rope_vit.layout.layout import grid_layout
from timm_rope_vit.layout.tiles import in_overlapping_windows


def random_layer(seed, **options):
    draw = random.Random(seed)
    grid, prefix = [draw.randint(1, 6), draw.randint(3, 7)], draw.randint(0, 2)
    window = [draw.randint(1, 5), draw.randint(2, 4)] if seed % 5 else [6, 7]
    rope = [None, AxialRope(8), MixedRope(8, 2)][seed % 3]
    bias = [None, RelativeBias(2, grid, prefix > 0), DecomposedBias(8, grid), MlpBias(2, 4, "cr")][seed % 4]
    layer = Attention(16, 2, num_prefix_tokens=prefix, rope=rope, rel_bias=bias, cosine=seed % 7 == 0, **options)
    places = oracles.grid_places(*grid, prefix)
    x = torch.randn(2, len(places), 16, dtype=torch.float64, requires_grad=True)
    return sharpen(layer).double(), x, grid, window, places


@pytest.mark.parametrize("seed", range(20))
def test_every_path_follows_the_formula(seed, monkeypatch):
    layer, x, grid, window, places = random_layer(seed)
    expected = torch.stack([oracles.attention(layer, s, places, oracles.within_reach(grid, window))[0] for s in x])
    layout, leaves = (
        in_overlapping_windows(grid_layout(x, grid, layer.num_prefix_tokens, None, None), window, x),
        [x, *layer.parameters()],
    )
    expected = (expected, *gradients(expected, leaves))
    monkeypatch.setattr("timm_rope_vit.ops.fast.chunks._MIN_QUERIES", 8)
    monkeypatch.setattr("timm_rope_vit.ops.fast.plan.CPU_BUDGET", [1, 700, 10**6][seed % 3])
    monkeypatch.setattr("timm_rope_vit.ops.fast.chunks._MIN_ROWS", 1 if seed < 10 else 8)
    for backend, dense_tokens in (("auto", 600), ("auto", 0), ("math", 600)):
        set_attention_backend(backend)
        monkeypatch.setattr("timm_rope_vit.ops.fast.plan.CPU_MAX_WHOLE_TOKENS", dense_tokens)
        actual = layer(x, layout=layout)
        assert_close((actual, *gradients(actual, leaves)), expected)


@pytest.mark.parametrize("seed", [1, 2, 3, 4, 6])
def test_windows_hold_for_a_masked_subset(seed):
    layer, x, grid, window, places = random_layer(seed)
    prefix, reaches = layer.num_prefix_tokens, oracles.within_reach(grid, window)
    keep = torch.stack([torch.randperm(grid[0] * grid[1])[:3] for _ in x])
    x, mask = x[:, : prefix + 3], ~torch.eye(prefix + 3).bool().roll(1, 1)
    actual = layer(x, layout=in_overlapping_windows(grid_layout(x, grid, prefix, mask, keep), window, x))
    for sample, indices, output in zip(x, keep.tolist(), actual, strict=True):
        kept = places[:prefix] + [places[prefix + i] for i in indices]
        pairs = iter(mask.flatten())
        expected = oracles.attention(layer, sample, kept, lambda q, k, pairs=pairs: next(pairs) and reaches(q, k))[0]
        assert_close(output, expected)


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("whole_tokens", [0, 600])
@pytest.mark.parametrize("seed", range(1, 9))
def test_windows_hold_for_a_subset(seed, whole_tokens, repeats, monkeypatch):
    monkeypatch.setattr("timm_rope_vit.ops.fast.plan.CPU_MAX_WHOLE_TOKENS", whole_tokens)
    monkeypatch.setattr("timm_rope_vit.ops.fast.plan.CPU_BUDGET", 1 if seed % 3 else 10**6)  # a part may hold no query
    layer, x, grid, window, places = random_layer(seed)
    prefix, reaches, leaves = layer.num_prefix_tokens, oracles.within_reach(grid, window), [x, *layer.parameters()]
    keep = torch.stack([torch.randperm(grid[0] * grid[1])[[0, 1, 0 if repeats else 2]] for _ in x])
    x = x[:, : prefix + 3]
    actual = layer(x, layout=in_overlapping_windows(grid_layout(x, grid, prefix, None, keep), window, x))
    kept = [places[:prefix] + [places[prefix + i] for i in indices] for indices in keep.tolist()]
    expected = torch.stack([oracles.attention(layer, *sample, reaches)[0] for sample in zip(x, kept, strict=True)])
    assert_close((actual, *gradients(actual, leaves)), (expected, *gradients(expected, leaves)))


@pytest.mark.parametrize("seed", [2, 6, 9])
def test_parts_have_second_derivatives_and_replay_their_dropout(seed, monkeypatch):
    monkeypatch.setattr("timm_rope_vit.ops.fast.plan.CPU_MAX_WHOLE_TOKENS", 0)
    layer, x, grid, window, _ = random_layer(seed, attn_drop=0.3)
    layout = in_overlapping_windows(grid_layout(x, grid, layer.num_prefix_tokens, None, None), window, x)

    def attend(x):
        with torch.random.fork_rng():
            torch.manual_seed(1)
            return layer(x, layout=layout)

    assert_close(torch.autograd.grad(attend(x).sum(), x, create_graph=True), torch.autograd.grad(attend(x).sum(), x))
    assert torch.autograd.gradgradcheck(attend, x, fast_mode=True)
    layer.train()
    assert torch.autograd.gradcheck(attend, x, fast_mode=True)
