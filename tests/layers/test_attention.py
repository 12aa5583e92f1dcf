import random

import oracles
import pytest
import torch
from support import gradients, sharpen
from torch.testing import assert_close

from timm_rope_vit import Attention, AxialRope, MixedRope, RelativeBias


def random_layer(seed):
    draw = random.Random(seed)
    grid, prefix = (draw.randint(1, 4), draw.randint(2, 5)), draw.randint(0, 3)
    rope = [None, AxialRope(8, theta=10_000, axes="yx"), MixedRope(8, 3)][seed % 3]
    bias = RelativeBias(3, grid, prefix=prefix > 0) if seed % 2 else None
    layer = Attention(24, 3, qk_norm=draw.random() < 0.3, num_prefix_tokens=prefix, rope=rope, rel_bias=bias)
    return sharpen(layer).double(), grid, oracles.grid_places(*grid, prefix)


def assert_same_with_gradients(actual, expected, leaves):
    assert_close((actual, *gradients(actual, leaves)), (expected, *gradients(expected, leaves)))


@pytest.mark.parametrize("seed", range(18))
def test_follows_the_formula(seed):
    layer, grid, places = random_layer(seed)
    x = torch.randn(2, len(places), 24, dtype=torch.float64, requires_grad=True)
    expected = torch.stack([oracles.attention(layer, sample, places)[0] for sample in x])
    assert_close(torch.jit.script(layer)(x, grid), expected)
    assert_same_with_gradients(layer(x, grid=grid), expected, [x, *layer.parameters()])


@pytest.mark.parametrize("seed", range(1, 7))
def test_kept_patches_keep_their_positions(seed):
    layer, grid, places = random_layer(seed)
    prefix, patches = layer.num_prefix_tokens, grid[0] * grid[1]
    keep = torch.stack([torch.randperm(patches)[: patches // 2 + 1] for _ in range(2)])
    x = torch.randn(2, prefix + keep.shape[1], 24, dtype=torch.float64, requires_grad=True)
    kept_places = [places[:prefix] + [places[prefix + i] for i in row] for row in keep.tolist()]
    expected = torch.stack([oracles.attention(layer, *sample)[0] for sample in zip(x, kept_places, strict=True)])
    assert_same_with_gradients(layer(x, grid, keep_indices=keep), expected, [x, *layer.parameters()])


@pytest.mark.parametrize("everywhere", [False, True])
def test_a_hook_on_qkv_keeps_the_unrotated_output(everywhere):
    layer, grid, places = random_layer(2)
    x, seen = torch.randn(2, len(places), 24, dtype=torch.float64), {}
    expected = layer(x, grid)
    register = torch.nn.modules.module.register_module_forward_hook if everywhere else layer.qkv.register_forward_hook
    with register(lambda module, inputs, output: seen.update({module: output})):
        actual = layer(x, grid)
    assert torch.equal(seen[layer.qkv], layer.qkv(x))
    assert_same_with_gradients(actual, expected, list(layer.parameters()))


def test_a_backward_hook_on_qkv_sees_the_gradient():
    layer, grid, places = random_layer(2)
    x, seen = torch.randn(2, len(places), 24, dtype=torch.float64, requires_grad=True), []
    layer.qkv.register_full_backward_hook(lambda module, inputs, outputs: seen.append(outputs[0]))
    layer(x, grid).sum().backward()
    assert_close(seen[0].sum(dim=(0, 1)), layer.qkv.bias.grad)


def test_per_sample_gradients_through_torch_func():
    layer, grid, places = random_layer(5)
    x = torch.randn(3, len(places), 24, dtype=torch.float64, requires_grad=True)
    actual = torch.func.vmap(torch.func.grad(lambda sample: layer(sample[None], grid).square().sum()))(x)
    assert_close(actual, torch.autograd.grad(layer(x, grid).square().sum(), x)[0])


@pytest.mark.parametrize("seed", [0, 1, 3])
@pytest.mark.parametrize("index", [-1, 20])
def test_an_index_off_the_grid_is_refused(seed, index):
    layer, grid, _ = random_layer(seed)
    x, keep = torch.randn(1, layer.num_prefix_tokens + 2, 24).double(), torch.tensor([[0, index]])
    with pytest.raises(ValueError, match="keep_indices must lie between 0 and"):
        layer(x, grid, keep_indices=keep)
    with pytest.raises(RuntimeError, match="out of bounds"):  # the check that stays on the device
        torch.jit.script(layer)(x, grid, keep_indices=keep)


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("options", [{}, {"qk_norm": True}])
def test_rotating_keeps_no_more_for_the_backward_pass_than_not_rotating(seed, options):
    def saved_bytes(rope):
        layer, saved = Attention(24, 3, rope=rope, **options), {}
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.setdefault(t.untyped_storage(), t), lambda t: t):
            layer(torch.randn(64, 12, 24), (3, 4))
        return sum(storage.nbytes() for storage in saved)

    assert saved_bytes(random_layer(seed)[0].rope.float()) < (1.2 if options else 1.03) * saved_bytes(None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Attention(32, 2)(torch.zeros(1, 13, 32), (3, 4)), "13 tokens are not 0 prefix tokens and a 3 x 4"),
        (lambda: Attention(32, 2)(torch.zeros(12, 32), (3, 4)), r"takes \(batch, tokens, 32\)"),
        (lambda: Attention(32, 2)(torch.zeros(1, 4, 32), (3, 4), None, torch.zeros(1, 3).long()), "keep_indices"),
        (lambda: Attention(32, 2)(torch.zeros(1, 4, 32), (2, 2), torch.ones(4, 4).long()), "must be boolean"),
        (lambda: Attention(32, 2)(torch.zeros(1, 4, 32), (2, 2), torch.ones(3, 3)), r"broadcast to \(1, heads, 4, 4\)"),
        (lambda: Attention(32, 2)(torch.zeros(1, 4, 32)), "pass grid="),
        (lambda: Attention(32, 2)(torch.zeros(1, 24, 32), (2, 3, 5)), "a 2 x 3 x 5 grid"),
        (lambda: Attention(32, 2)(torch.zeros(1, 6, 32), (-2, -3)), "grid must be positive"),
        (lambda: Attention(32, 3), "do not split into 3 heads"),
        (lambda: Attention(32, 2, rope=AxialRope(8)), "head_dim=16"),
        (lambda: Attention(32, 2, rel_bias=RelativeBias(4, 3)), "num_heads=2"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
