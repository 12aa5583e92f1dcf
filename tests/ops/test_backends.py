import copy
import sys

import oracles
import pytest
import torch
import xformers_cpu
from support import TINY, gradients, sharpen, small
from torch.testing import assert_close

from timm_rope_vit import Attention, AxialRope, MixedRope, RelativeBias, set_attention_backend
from timm_rope_vit.layout.layout import grid_layout
from timm_rope_vit.ops.bias import Position
from timm_rope_vit.ops.dispatch import attend
from timm_rope_vit.ops.fast.plan import choose_plan

NAMES = ["auto", "sdpa", "xformers", "math"]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return request.param


@pytest.fixture(params=NAMES)
def backend(request, device, monkeypatch):
    if request.param == "xformers":
        pytest.importorskip("xformers.ops")
        if device == "cpu":
            xformers_cpu.install(monkeypatch)
    set_attention_backend(request.param)
    return request.param


def layer(**kwargs):
    position = {"rope": MixedRope(16, 2), "rel_bias": RelativeBias(2, (3, 4), prefix=True)}
    return sharpen(Attention(32, 2, num_prefix_tokens=1, scale=0.4, **position | kwargs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mask_type", [None, torch.bool, torch.float32])
def test_scale_bias_mask_and_dtype_mean_the_same(backend, device, mask_type, dtype):
    attn, x, places = layer().to(dtype), torch.randn(2, 13, 32).to(dtype), oracles.grid_places(3, 4, 1)
    allowed = (
        torch.ones(13, 13, dtype=torch.bool) if mask_type is None else (torch.rand(13, 13) > 0.4) | torch.eye(13).bool()
    )
    exact, x64 = copy.deepcopy(attn).double(), x.double().requires_grad_()
    expected = torch.stack(
        [oracles.attention(exact, s, places, lambda q, k: allowed[places.index(q), places.index(k)])[0] for s in x64]
    )
    mask = {None: None, torch.bool: allowed.to(device), torch.float32: allowed.float().log().to(device)}[mask_type]
    x = x.to(device).requires_grad_()
    actual = attn.to(device)(x, (3, 4), mask)
    assert actual.dtype == dtype
    wanted = (expected, *gradients(expected, [x64, *exact.parameters()]))
    for got, want in zip((actual, *gradients(actual, [x, *attn.parameters()])), wanted, strict=True):
        tolerance = 1e-4 if dtype == torch.float32 else 0.06
        assert_close(got.cpu().double(), want, rtol=0, atol=tolerance * (1 + want.abs().max().item()))


@pytest.mark.parametrize("name", ["vit_relbias_tiny", "swin_rope_mixed_tiny"])
def test_a_cpu_with_native_bf16_trains_to_the_same_gradients(name, monkeypatch):
    monkeypatch.setattr("timm_rope_vit.ops.fast.plan.cpu_has_bf16", lambda: True)
    model, x = small(name), torch.randn(2, 3, 18, 27)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = model(x)
    for got, want in zip(*(gradients(y, model.parameters()) for y in (mixed, model(x))), strict=True):
        assert_close(got, want, rtol=0, atol=0.1 * (1 + want.abs().max().item()))


def test_a_query_with_no_keys_attends_to_nothing(backend, device):
    attn, x = layer().to(device), torch.randn(1, 13, 32, device=device, requires_grad=True)
    mask = torch.ones(13, 13, dtype=torch.bool, device=device)
    mask[4] = False
    y = attn(x, (3, 4), mask)
    assert_close(y[0, 4], attn.proj.bias)
    assert all(g.isfinite().all() for g in gradients(y, [x, *attn.parameters()]))


def test_dropout_drops_its_share_and_rescales_forward_and_backward(backend, device):
    q = torch.zeros(8, 32, 4, 32, device=device)
    v = torch.eye(32, device=device)[:, None].expand_as(q).clone().requires_grad_()  # the output is then the weights
    weights = attend(torch.stack((q, q, v), 2), Position(), grid_layout(q, [4, 8], 0, None, None), 1.0, 0.25)
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert_close(weights[weights > 0], torch.full_like(weights, 1 / 32 / 0.75)[weights > 0])
    assert_close(torch.autograd.grad(weights.sum(), v)[0][..., 0], weights.sum(dim=1).transpose(1, 2))


def test_dropout_acts_in_training_only(backend, device):
    attn, x = layer(attn_drop=0.5).to(device), torch.randn(1, 13, 32, device=device)
    assert torch.equal(attn(x, (3, 4)), attn(x, (3, 4)))
    assert not torch.allclose(attn.train()(x, (3, 4)), attn(x, (3, 4)))


def test_only_the_bias_trains(backend, device):
    attn, x = layer().to(device), torch.randn(2, 13, 32, device=device)
    expected = gradients(attn(x, (3, 4)), [attn.rel_bias.table])
    attn.requires_grad_(False).rel_bias.requires_grad_()
    assert_close(gradients(attn(x, (3, 4)), [attn.rel_bias.table]), expected)


@pytest.mark.parametrize("name", TINY)
def test_models_agree_with_plain_math(backend, device, name):
    model, x = small(name).to(device), torch.randn(2, 3, 18, 27, device=device)
    actual = model(x)
    actual = (actual, *gradients(actual, model.parameters()))
    assert model(x[:0]).shape == (0, 5)
    set_attention_backend("math")
    expected = model(x)
    assert_close(actual, (expected, *gradients(expected, model.parameters())), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("batch", "heads"), [(66_000, 1), (1, 66_000)])
@pytest.mark.parametrize("shared_mask", [False, True])
def test_more_batches_or_heads_than_a_cuda_grid_holds(device, batch, heads, shared_mask, monkeypatch):
    monkeypatch.setattr(
        "timm_rope_vit.ops.fast.attention.choose_plan", lambda facts: choose_plan(facts._replace(device="cuda"))
    )
    q, k, v = torch.randn(3, batch, 2, heads, 8, device=device)
    mask = torch.randn(1 if shared_mask else batch, heads, 2, 2, device=device)
    weights = (0.5 * torch.einsum("bqhd,bkhd->bhqk", q, k) + mask).softmax(-1)
    actual = attend(torch.stack((q, k, v), 2), Position(pairs=mask), grid_layout(q, [1, 2], 0, None, None), 0.5, 0.0)
    assert_close(actual, torch.einsum("bhqk,bkhd->bqhd", weights, v), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("blocks", [False, True])
@pytest.mark.parametrize(
    "position", [{}, {"rope": None}, {"rel_bias": None}, {"rope": AxialRope(16), "rel_bias": None}]
)
def test_a_hessian_vector_product_equals_the_formulas(backend, device, position, blocks, monkeypatch):
    monkeypatch.setattr("timm_rope_vit.ops.fast.plan.CPU_MAX_WHOLE_TOKENS", 0 if blocks else 600)
    attn, x, places = layer(**copy.deepcopy(position)), torch.randn(1, 13, 32), oracles.grid_places(3, 4, 1)
    exact, directions = copy.deepcopy(attn).double(), [torch.randn_like(p) for p in attn.parameters()]

    def product(output, module):
        first = torch.autograd.grad(output.sin().sum(), module.parameters(), create_graph=True)
        along = sum((g * d.to(g)).sum() for g, d in zip(first, directions, strict=True))
        return [g.cpu().double() for g in torch.autograd.grad(along, module.parameters())]

    actual = product(attn.to(device)(x.to(device), (3, 4)), attn)
    for got, want in zip(actual, product(oracles.attention(exact, x[0].double(), places)[0], exact), strict=True):
        assert_close(got, want, rtol=0, atol=1e-4 * (1 + want.abs().max().item()))


def test_second_derivatives_through_a_kernels_dropout_name_the_remedy():
    attn, x = layer(attn_drop=0.1).train(), torch.randn(1, 13, 32, requires_grad=True)
    set_attention_backend("sdpa")
    with pytest.raises(RuntimeError, match=r'set_attention_backend\("math"\)'):
        torch.autograd.grad(attn(x, (3, 4)).sum(), x, create_graph=True)
    set_attention_backend("math")
    (gradient,) = torch.autograd.grad(attn(x, (3, 4)).sum(), x, create_graph=True)
    assert torch.autograd.grad(gradient.square().sum(), x)[0].any()


def test_forward_mode_derivatives():
    attn, x = layer().double(), torch.randn(1, 13, 32, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: attn(x, (3, 4)), x, check_forward_ad=True, fast_mode=True)


def test_a_backend_that_cannot_run_says_why(monkeypatch):
    with pytest.raises(ValueError, match="'flash'; choose from"):
        set_attention_backend("flash")
    pytest.importorskip("xformers.ops")
    set_attention_backend("xformers")
    with pytest.raises(RuntimeError, match="needs a supported CUDA GPU"):
        layer()(torch.randn(1, 13, 32), (3, 4))
    monkeypatch.delattr("xformers.ops.memory_efficient_attention")
    with pytest.raises(RuntimeError, match="mslk"):
        set_attention_backend("xformers")
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(RuntimeError, match="Install triton"):
        set_attention_backend(rotation="triton")


@pytest.mark.parametrize(("grid", "prefix"), [((5, 7), 0), ((7, 3), 2), ((1, 9), 1), ((6, 1), 1)])
def test_bias_in_chunks_follows_the_formula(backend, device, monkeypatch, grid, prefix):
    monkeypatch.setattr("timm_rope_vit.ops.fast.plan.CPU_MAX_WHOLE_TOKENS", 0)
    for name, value in (
        ("plan.BUDGET", 1),
        ("plan.CPU_BUDGET", 1),
        ("chunks._MIN_QUERIES", 8),
        ("chunks._MIN_ROWS", 2),
    ):
        monkeypatch.setattr(f"timm_rope_vit.ops.fast.{name}", value)
    bias = RelativeBias(2, grid, prefix=prefix > 0)
    attn = sharpen(Attention(32, 2, num_prefix_tokens=prefix, rope=MixedRope(16, 2), rel_bias=bias))
    exact, places = copy.deepcopy(attn).double(), oracles.grid_places(*grid, prefix)
    x = torch.randn(2, len(places), 32)
    expected = torch.stack([oracles.attention(exact, sample, places)[0] for sample in x.double()])
    actual = attn.to(device)(x.to(device), grid)
    assert_close(
        (actual, *gradients(actual, attn.parameters())),
        (expected, *gradients(expected, exact.parameters())),
        rtol=1e-4,
        atol=1e-4,
        check_dtype=False,
        check_device=False,
    )


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("rel_bias", ["none", "table", "decomposed"])
def test_overlapping_windows_agree_with_plain_math(backend, device, monkeypatch, rel_bias, split):
    for name in ("BUDGET", "CPU_BUDGET", "CPU_MAX_WHOLE_TOKENS") if split else ():
        monkeypatch.setattr(f"timm_rope_vit.ops.fast.plan.{name}", 8)
    model = small(TINY[1], depth=1, window_size=3, rel_bias=rel_bias).to(device)
    x, sizes = torch.randn(2, 3, 18, 27, device=device), [(18, 27), (9, 20)]
    actual = model(x, image_sizes=sizes)
    actual = (actual, *gradients(actual, model.parameters()))
    set_attention_backend("math")
    expected = model(x, image_sizes=sizes)
    assert_close(actual, (expected, *gradients(expected, model.parameters())), rtol=1e-3, atol=1e-4)
