import random

import oracles
import pytest
import torch
from support import gradients, sharpen
from torch.testing import assert_close

from timm_rope_vit import AxialRope, MixedRope, RelativeBias
from timm_rope_vit.layers.window_attention import WindowAttention


@pytest.mark.parametrize("path", ["folded", "per image", "dynamic"])
@pytest.mark.parametrize("seed", range(24))
def test_equals_dense_masked_attention_at_any_size(seed, path, monkeypatch):
    monkeypatch.setattr("timm_rope_vit.ops.window_attention._MIN_HEADS_PER_CALL", 0 if path == "per image" else 10**6)
    monkeypatch.setattr("torch.jit.is_tracing", lambda: path == "dynamic")
    draw = random.Random(seed)
    window = (draw.randint(1, 5), draw.randint(2, 4))
    size = [draw.choice((1, side - 1 or 1, side, side + 1, 2 * side, draw.randint(1, 9))) for side in window]
    rope = [None, AxialRope(8), MixedRope(8, 2)][seed % 3]
    bias = RelativeBias(2, window) if seed % 3 == 0 or seed % 5 == 0 else None
    layer = sharpen(WindowAttention(16, 2, window, shifted=seed % 4 > 0, rope=rope, rel_bias=bias)).double()
    x = torch.randn(2, *size, 16, dtype=torch.float64, requires_grad=True)
    actual, expected = layer(x), torch.stack([oracles.window_attention(layer, sample)[0] for sample in x])
    leaves = [x, *layer.parameters()]
    assert_close((actual, *gradients(actual, leaves)), (expected, *gradients(expected, leaves)))
    with torch.no_grad():
        assert_close(layer(x), expected)
