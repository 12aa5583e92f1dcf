"""Models for clips and volumes. `tests/layers/test_axes.py` holds their attention to the formula."""

import pytest
import torch
from designs import volume_model
from support import TINY, among, gradients, small
from torch.testing import assert_close

from timm_rope_vit import set_attention_backend


@pytest.mark.parametrize("name", TINY)
def test_any_size_agrees_with_plain_math_and_depends_on_the_order_of_frames(name):
    model = volume_model(name)
    for size in [(1, 3, 2), (5, 18, 27), (12, 44, 40)]:
        x = torch.randn(1, 3, *size)
        set_attention_backend("math")
        expected = model(x)
        set_attention_backend("auto")
        actual = model(x)
        leaves = list(model.parameters())
        assert_close(
            (actual, *gradients(actual, leaves)), (expected, *gradients(expected, leaves)), rtol=1e-3, atol=1e-4
        )
    reversed_patches = x.unflatten(2, (-1, 2)).flip(2).flatten(2, 3)
    assert not torch.allclose(model(reversed_patches), actual, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "shapes"), [(TINY[1], [(2, 32, 3, 5, 7)] * 2), (TINY[5], [(2, 3, 5, 7, 16), (2, 3, 3, 4, 32)])]
)
def test_features_only(name, shapes):
    maps = volume_model(name, features_only=True)(torch.randn(2, 3, 5, 18, 27))
    assert [tuple(level.shape) for level in maps] == shapes


@pytest.mark.parametrize("name", among(TINY, ci=[TINY[1]]))
@torch.no_grad()
def test_scripted_and_compiled(name):
    model, x = volume_model(name, abs_pos=True), torch.randn(2, 3, 5, 18, 27)
    for captured in (torch.jit.script(model), torch.compile(model, backend="eager", fullgraph=True)):
        assert_close(captured(x), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: volume_model(TINY[0])(torch.zeros(1, 3, 16, 16)), r"\(batch, channels, depth, height, width\)"),
        (lambda: small(TINY[0])(torch.zeros(1, 3, 4, 16, 16)), r"\(batch, channels, height, width\)"),
        (lambda: small(TINY[0], img_size=(4, 16, 16)), "patch_size of three numbers"),
        (lambda: volume_model(TINY[0], img_size=(16, 16)), r"\(depth, height, width\)"),
        (lambda: volume_model(TINY[0], rel_bias="decomposed"), "serves two axes"),
        (lambda: volume_model(TINY[0], pyramid=True), "serve two axes"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse()
