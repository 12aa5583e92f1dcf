"""Inference overwrites the MLP's hidden tensor and runs Swin's stages in slices; nobody may notice."""

import pytest
import torch
from support import SWINS, TINY, small
from torch.testing import assert_close


@pytest.fixture(autouse=True)
def _slices_of_two_images(monkeypatch):
    monkeypatch.setattr("timm_rope_vit.models.swin._SLICE_ELEMENTS", 2 * 9 * 11 * 16)


@pytest.mark.parametrize("name", TINY)
def test_same_outputs_as_with_gradients(name):
    model, x = small(name), torch.randn(5, 3, 18, 22)
    with torch.no_grad():
        actual = model(x)
    assert_close(actual, model(x))


@pytest.mark.parametrize("name", [TINY[0], SWINS[0]])
@pytest.mark.parametrize("where", ["mlp.fc1", "mlp.act", "attn.qkv", "norm1"])
def test_a_hook_sees_the_whole_batch_unchanged(name, where):
    model, x, seen = small(name), torch.randn(5, 3, 18, 22), []
    layer = next(module for key, module in model.named_modules() if key.endswith(where))
    layer.register_forward_hook(lambda module, inputs, output: seen.append((inputs[0], output)))
    model(x)
    with torch.no_grad():
        model(x)
        assert_close(seen[1:], seen[:1])
        assert_close(layer.forward(seen[1][0]), seen[1][1])
