"""One, two and three axes, on a grid and at free coordinates."""

import random

import oracles
import pytest
import torch
from support import gradients, sharpen
from torch.testing import assert_close

from timm_rope_vit import Attention, AxialRope, DistanceBias, MixedRope, RelativeBias, set_attention_backend
from timm_rope_vit.layers.bias import DecomposedBias, MlpBias
from timm_rope_vit.layout.layout import Layout, grid_layout
from timm_rope_vit.layout.tiles import in_overlapping_windows
from timm_rope_vit.layout.windows import shifted_window_layouts


def random_layer(seed, grid, prefix):
    axes = len(grid)
    rope = [None, AxialRope(12, num_axes=axes), MixedRope(12, 2, num_axes=axes)][seed // 3 % 3]
    bias = [RelativeBias(2, grid, prefix > 0), DistanceBias(2), MlpBias(2, 4, "cr", num_axes=axes), None][seed % 4]
    return sharpen(Attention(24, 2, num_prefix_tokens=prefix, rope=rope, rel_bias=bias)).double()


def assert_same(actual, expected, leaves):
    assert_close((actual, *gradients(actual, leaves)), (expected, *gradients(expected, leaves)))


@pytest.mark.parametrize("seed", range(16))
def test_every_path_follows_the_formula_on_one_and_three_axes(seed, monkeypatch):
    draw = random.Random(seed)
    grid, prefix = [draw.randint(1, 4) for _ in range(3)] if seed % 3 else [draw.randint(5, 20)], draw.randint(0, 2)
    window = [draw.randint(1, 3) for _ in grid] if seed > 7 else grid
    layer, places = random_layer(seed, grid, prefix), oracles.places_of(grid, prefix)
    x = torch.randn(1, len(places), 24, dtype=torch.float64, requires_grad=True)
    expected = oracles.attention(layer, x[0], places, oracles.within_reach(grid, window))[0][None]
    leaves = [x, *layer.parameters()]
    expected = (expected, *gradients(expected, leaves))
    monkeypatch.setattr("timm_rope_vit.ops.fast.chunks._MIN_QUERIES", 4)
    monkeypatch.setattr("timm_rope_vit.ops.fast.plan.CPU_BUDGET", 200)
    for backend, dense_tokens in (("auto", 600), ("auto", 0), ("math", 600)):
        set_attention_backend(backend)
        monkeypatch.setattr("timm_rope_vit.ops.fast.plan.CPU_MAX_WHOLE_TOKENS", dense_tokens)
        layout = in_overlapping_windows(grid_layout(x, grid, prefix, None, None), window, x)
        actual = layer(x, grid) if window == grid else layer(x, layout=layout)
        assert_close((actual, *gradients(actual, leaves)), expected)


@pytest.mark.parametrize("seed", range(8))
def test_shifted_windows_on_three_axes_follow_the_formula(seed):
    draw = random.Random(seed)
    sides, window = [draw.randint(1, 4) for _ in range(3)], [draw.randint(2, 3) for _ in range(3)]
    layer = random_layer(seed + 3, window, 0)
    x = torch.randn(1, *sides, 24, dtype=torch.float64, requires_grad=True)
    for shifted, layout in enumerate(shifted_window_layouts(x, window, has_table=True)):
        expected = oracles.window_attention(layer, x[0], window, shifted)[0][None]
        assert_same(layer(x, layout=layout), expected, [x, *layer.parameters()])


@pytest.mark.parametrize(
    ("head_dim", "axes", "pairs"), [(32, 3, [5, 5, 6]), (64, 3, [11, 11, 10]), (12, 3, [2, 2, 2]), (10, 1, [5])]
)
def test_channel_pairs_divide_among_the_axes_as_documented(head_dim, axes, pairs):
    ladders = [torch.tensor([100 ** (-t / n) for t in range(n)]) for n in pairs]
    steps = torch.eye(axes).flip(0)  # one column, then one row, then one frame
    assert_close(AxialRope(head_dim, num_axes=axes)([], Layout([], steps[None]))[0, :, 0], torch.block_diag(*ladders))


def free_case(seed):
    axes, prefix = 1 + seed % 3, seed % 2
    rope = MixedRope(12, 2, num_axes=axes) if seed % 4 else AxialRope(12, num_axes=axes)
    layer = Attention(24, 2, num_prefix_tokens=prefix, rope=rope, rel_bias=DistanceBias(2) if seed > 2 else None)
    return sharpen(layer), torch.randn(2, prefix + 7, 24), 5 * torch.randn(1 + seed // 2 % 2, 7, axes)


@pytest.mark.parametrize("seed", range(8))
def test_free_coordinates_follow_the_formula(seed):
    layer, x, coords = (value.double() for value in free_case(seed))
    places = [[None] * layer.num_prefix_tokens + list(map(tuple, own.tolist())) for own in coords.expand(2, -1, -1)]
    expected = torch.stack([oracles.attention(layer, *sample)[0] for sample in zip(x, places, strict=True)])
    assert_same(layer(x, coords=coords), expected, list(layer.parameters()))
    assert_close(torch.jit.script(layer)(x, coords=coords), expected)
    assert torch.autograd.gradcheck(lambda coords: layer(x, coords=coords), coords.requires_grad_(), fast_mode=True)


@pytest.mark.parametrize("seed", [0, 2, 4, 6])
def test_adding_a_constant_to_the_coordinates_changes_nothing(seed):
    layer, x, coords = free_case(seed)
    coords = (8 * coords).round() / 8  # exact in float32 even after the shift
    assert_close(layer(x, coords=coords + 100_000 * torch.ones(coords.shape[2]).cumsum(0)), layer(x, coords=coords))


@pytest.mark.parametrize("seed", [4, 5])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.uint16, torch.int64, torch.bfloat16])
def test_coordinates_mean_the_same_in_every_type(seed, dtype):
    layer, x, coords = free_case(seed)
    whole = torch.randint(-100 if dtype.is_signed else 0, 100, coords.shape)
    assert_close(layer(x, coords=whole.to(dtype)), layer(x, coords=whole.float()), rtol=0, atol=1e-4)


@pytest.mark.parametrize("hidden", [-torch.inf, -1e30])
@pytest.mark.parametrize("sequences", [1, 2])
def test_the_place_of_masked_padding_changes_nothing(sequences, hidden):
    torch.manual_seed(0)
    layer = Attention(24, 2, rope=AxialRope(12, num_axes=1), rel_bias=DistanceBias(2))
    x, times = torch.randn(2, 7, 24), 1.7e9 + 5 * torch.rand(sequences, 7, 1, dtype=torch.float64)
    mask = torch.zeros(2, 1, 1, 7)
    times[:, :2], mask[..., :2] = 0, hidden
    for attend in (layer, torch.jit.script(layer), torch.compile(layer, backend="eager", fullgraph=True)):
        assert_close(attend(x, coords=times, attn_mask=mask)[:, 2:], layer(x[:, 2:], coords=times[:, 2:]))


def test_an_empty_set_of_points_gives_an_empty_output():
    layer, x, coords = free_case(4)
    assert layer(x[:, :0], coords=coords[:, :0]).shape == (len(x), 0, 24)


def test_a_number_is_refused_as_a_grid():
    with pytest.raises(ValueError, match=r"such as \(9,\)"):
        Attention(24, 2)(torch.zeros(1, 9, 24), grid=9)


def test_the_coordinates_of_a_grid_give_its_output_with_a_mask_and_compiled():
    layer, x, _ = free_case(7)
    coords, mask = torch.tensor([oracles.places_of((1, 7))]).float(), torch.rand(2, 1, 8, 8) > 0.3
    assert_close(layer(x, coords=coords, attn_mask=mask), layer(x, (1, 7), mask))
    assert_close(torch.compile(layer, backend="eager", fullgraph=True)(x, coords=coords), layer(x, (1, 7)))


class GridOnly(torch.nn.Module):
    def forward(self, grid):
        return torch.zeros(grid[0] * grid[1], 1, 6)


@pytest.mark.parametrize(
    ("encoding", "call", "message"),
    [
        ({"rel_bias": RelativeBias(2, 3)}, {}, "cannot serve coords="),
        ({"rel_bias": MlpBias(2, 4, "cr")}, {}, "cannot serve coords="),
        ({"rel_bias": DecomposedBias(12, 3)}, {}, "cannot serve coords="),
        ({"rope": GridOnly()}, {}, "GridOnly needs a grid"),
        ({"rope": AxialRope(12, coords="rescaled", grid=3)}, {}, '"rescaled" needs a grid'),
        ({"rope": AxialRope(12, num_axes=3)}, {}, "num_axes=2"),
        ({"rope": AxialRope(12)}, {"coords": None, "grid": (1, 2, 3)}, "num_axes=3"),
        ({"rel_bias": RelativeBias(2, 3)}, {"coords": None, "grid": (1, 2, 3)}, "built for 2 axes"),
        ({}, {"grid": (2, 3)}, "one or the other"),
        ({}, {"coords": torch.zeros(6, 2)}, r"\(1 or 1, tokens, axes\)"),
        ({}, {"coords": torch.zeros(1, 5, 2)}, "5 patches with a place"),
    ],
)
def test_what_cannot_be_served_is_named(encoding, call, message):
    with pytest.raises(ValueError, match=message):
        Attention(24, 2, **encoding)(torch.zeros(1, 6, 24), **{"coords": torch.zeros(1, 6, 2)} | call)
