import random

import oracles
import pytest
import torch
from support import gradients, sharpen
from torch.testing import assert_close

from timm_rope_vit import Attention, AxialRope, MixedRope, RelativeBias
from timm_rope_vit.layout.windows import shifted_window_layouts


@pytest.mark.parametrize("path", ["fixed", "dynamic"])
@pytest.mark.parametrize("seed", range(24))
def test_windows_equal_dense_masked_attention_at_any_size(seed, path, monkeypatch):
    monkeypatch.setattr("timm_rope_vit.layout.windows.is_dynamic", lambda sizes: path == "dynamic")
    monkeypatch.setattr("timm_rope_vit.layout.gathers.is_dynamic", lambda sizes: path == "dynamic")
    draw = random.Random(seed)
    window, shifted = (draw.randint(1, 5), draw.randint(2, 4)), seed % 4 > 0
    size = [draw.choice((1, side - 1 or 1, side, side + 1, 2 * side, draw.randint(1, 9))) for side in window]
    rope = [None, AxialRope(8), MixedRope(8, 2)][seed % 3]
    bias = RelativeBias(2, window) if seed % 3 == 0 or seed % 5 == 0 else None
    layer = sharpen(Attention(16, 2, rope=rope, rel_bias=bias)).double()
    x = torch.randn(2, *size, 16, dtype=torch.float64, requires_grad=True)
    layout = shifted_window_layouts(x, window, has_table=seed % 2 == 0)[shifted]
    actual = layer(x, layout=layout)
    expected = torch.stack([oracles.window_attention(layer, sample, window, shifted)[0] for sample in x])
    leaves = [x, *layer.parameters()]
    assert_close((actual, *gradients(actual, leaves)), (expected, *gradients(expected, leaves)))
    with torch.no_grad():
        assert_close(layer(x, layout=layout), expected)
