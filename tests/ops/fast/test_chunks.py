import pytest
import torch
from support import gradients, sharpen, small
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from timm_rope_vit import Attention, RelativeBias
from timm_rope_vit.layers.bias import DecomposedBias
from timm_rope_vit.layout.layout import grid_layout
from timm_rope_vit.layout.tiles import in_overlapping_windows
from timm_rope_vit.ops.attention import attention_logits
from timm_rope_vit.ops.bias import Position, position_terms
from timm_rope_vit.ops.dispatch import attend
from timm_rope_vit.ops.fast import chunks, plan


class LargestAllocation(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "timm_rope_vit":  # look inside
            with self:
                return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args)
        result = func(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            self.elements = max(self.elements, tensor.untyped_storage().nbytes() // tensor.element_size())
        return result


def layer(grid, **kwargs):
    return sharpen(Attention(8, 1, num_prefix_tokens=1, rel_bias=RelativeBias(1, grid, prefix=True), **kwargs))


@pytest.mark.parametrize("case", ["table", "table with dropout", "decomposed", "windows"])
def test_a_large_grid_neither_makes_nor_keeps_a_tokens_by_tokens_tensor(case, monkeypatch):
    monkeypatch.setattr(plan, "CPU_BUDGET", 2**19)
    tokens, saved = 1 + 48 * 48, {}

    def record(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    attn, x = layer((48, 48), attn_drop=0.1 * ("dropout" in case)).train(), torch.randn(1, tokens, 8)
    attn.rel_bias = {"decomposed": DecomposedBias(8, 48), "windows": None}.get(case, attn.rel_bias)
    layout = in_overlapping_windows(grid_layout(x, [48, 48], 1, None, None), [24 if case == "windows" else 48] * 2, x)
    with LargestAllocation() as largest:
        with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
            y = attn(x, layout=layout)
        y.sum().backward()
    assert 30 * tokens < largest.elements < tokens**2 / 5
    assert (
        sum(tensor.untyped_storage().nbytes() // 4 for tensor in saved.values())
        < (500 if case == "decomposed" else 150) * tokens
    )


def test_chunks_replay_their_dropout_in_the_backward_pass():
    attn = layer((26, 25), attn_drop=0.3).double().train()
    x, direction = torch.randn(2, 1, 651, 8, dtype=torch.float64)

    def loss(x):
        torch.manual_seed(1)
        return attn(x, (26, 25)).square().sum()

    (gradient,) = torch.autograd.grad(loss(x.requires_grad_()), x)
    assert_close((gradient * direction).sum(), (loss(x + 1e-6 * direction) - loss(x - 1e-6 * direction)) / 2e-6)


def test_chunks_match_the_dense_bias_under_autocast():
    attn, x = layer((26, 25)), torch.randn(2, 651, 8)
    with torch.autocast("cpu", torch.bfloat16):
        blocks = attn(x, (26, 25))
    dense = attn(x, (26, 25), attn_mask=torch.ones(651, 651, dtype=torch.bool))
    assert blocks.dtype == torch.bfloat16
    with torch.inference_mode():
        assert_close(attn(x, (26, 25)), dense.detach())
    pairs = zip(
        (blocks, *gradients(blocks, attn.parameters())), (dense, *gradients(dense, attn.parameters())), strict=True
    )
    for got, want in pairs:
        assert_close(got.float(), want, rtol=0, atol=0.05 * (1 + want.abs().max().item()))


@pytest.mark.parametrize("table_heads", [1, 3])
def test_chunks_too_large_for_all_heads_match_the_formula(table_heads, monkeypatch):
    monkeypatch.setattr(plan, "CPU_BUDGET", 2 * 2 * 200 * 651)  # two heads, then the third
    shapes = [(2, 651, 3, 3, 4), (table_heads, 51, 49), (table_heads, 3)]
    qkv, table, prefix = inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    layout = grid_layout(qkv, [26, 25], 1, None, None)
    positions = [position_terms(qkv, layout, None, table, prefix, False) for _ in range(2)]
    split = attend(qkv, positions[0], layout, 0.5, 0.0)
    dense = torch.einsum("bhqk,bkhd->bqhd", attention_logits(qkv, positions[1], layout, 0.5).softmax(-1), qkv[:, :, 2])
    assert_close((split, *gradients(split, inputs)), (dense, *gradients(dense, inputs)))


@pytest.mark.parametrize("products", [torch.float32, torch.bfloat16], ids=["as on a CPU", "as on CUDA"])
def test_large_logits_in_bf16_keep_their_gradients(products, monkeypatch):
    """Real DINOv2 logits reach hundreds, with small differences between them."""
    monkeypatch.setattr(chunks, "_product_dtype", lambda q: products)
    qkv = torch.randn(1, 650, 3, 2, 16)
    qkv[:, :, :2, :, 0] = 32 + 0.1 * qkv[:, :, :2, :, 0]
    qkv = qkv.bfloat16().requires_grad_()
    exact, position = qkv.detach().double().requires_grad_(), Position(table=torch.zeros(1, 1, 3 + 51 * 49))
    layout, direction = grid_layout(qkv, [26, 25], 0, None, None), torch.randn(1, 650, 2, 16)
    weights = attention_logits(exact, position, layout, 0.25).softmax(-1)
    (want,) = torch.autograd.grad(torch.einsum("bhqk,bkhd->bqhd", weights, exact[:, :, 2]), exact, direction.double())
    (got,) = torch.autograd.grad(attend(qkv, position, layout, 0.25, 0.0), qkv, direction.bfloat16())
    for k_or_v in (1, 2):
        assert (got - want)[:, :, k_or_v].norm() < 0.01 * want[:, :, k_or_v].norm()


@pytest.mark.parametrize(("bias", "window", "dropout"), [("table", 9, 0.25), ("decomposed", 3, 0), ("table", 3, 0)])
def test_the_operators_pass_opcheck(bias, window, dropout, monkeypatch):
    monkeypatch.setattr(plan, "CPU_MAX_WHOLE_TOKENS", 0)
    model, calls = small("vit_relbias_tiny", rel_bias=bias, window_size=window, attn_drop_rate=dropout).train(), []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "timm_rope_vit":
                calls.append((func, args))
            return func(*args, **kwargs or {})

    with Recorder():
        model(torch.randn(2, 3, 32, 20), image_sizes=[(32, 9), (15, 20)]).sum().backward()
    for operator, arguments in (calls[0], calls[-1]):
        trains = "backward" not in operator.name()
        fresh = [x.detach().requires_grad_(trains and x.requires_grad) if torch.is_tensor(x) else x for x in arguments]
        torch.library.opcheck(operator, fresh)
        assert torch.Tag.cudagraph_unsafe in operator.tags


class RandomDraws(TorchDispatchMode):
    """Each random operation's name, and whether it brought a generator of its own."""

    def __init__(self):
        super().__init__()
        self.draws = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "timm_rope_vit":  # look inside
            with self:
                return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args)
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.draws.append((func.overloadpacket.__name__, (kwargs or {}).get("generator") is not None))
        return func(*args, **kwargs or {})


def test_chunks_drop_their_share_and_need_no_devices_random_state(monkeypatch):
    """Saving and restoring that state fails on MPS. So one seed is drawn, and both passes start from it."""
    monkeypatch.setattr(plan, "CPU_MAX_WHOLE_TOKENS", 0)
    q, v = torch.zeros(8, 32, 4, 32), torch.eye(32)[:, None].repeat(8, 1, 4, 1).requires_grad_()
    position, layout = Position(table=torch.zeros(1, 1, 3 + 7 * 15)), grid_layout(q, [4, 8], 0, None, None)
    with RandomDraws() as seen:
        weights = attend(torch.stack((q, q, v), dim=2), position, layout, 1.0, 0.25)
        (grad_v,) = torch.autograd.grad(weights.sum(), v)
    assert seen.draws == [("randint", False), ("rand", True), ("rand", True)]
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert_close(weights.max(), torch.tensor(1 / 32 / 0.75))
    assert_close(grad_v[..., 0], weights.sum(dim=1).transpose(1, 2))


def naflex_batch(side):
    coords = torch.cartesian_prod(torch.arange(side), torch.arange(side))[None]
    return {"patches": torch.randn(1, side * side, 48), "patch_coord": coords}


def image(side):
    return torch.randn(1, 3, 4 * side, 4 * side)


MODES = {
    "eager": lambda model, side: model(image(side)),
    "padded": lambda model, side: model(image(side), image_sizes=[(4 * side - 9, 4 * side)]),
    "naflex": lambda model, side: model(naflex_batch(side)),
    "patch dropout": lambda model, side: model.train()(image(side)),
    "keep_indices": lambda model, side: model.forward_features(image(side), torch.randperm(side**2)[None, ::2]),
    "script": lambda model, side: torch.jit.script(model)(image(side)),
    "export": lambda model, side: torch.export.export(model, (image(side),)).module()(image(side)),
}


@pytest.mark.parametrize("mode", MODES)
def test_windows_are_linear_in_every_mode(mode, monkeypatch):
    monkeypatch.setattr(plan, "CPU_MAX_WHOLE_TOKENS", 10**9)  # one call, as on a GPU
    model, peaks = small("vit_relbias_tiny", depth=1, window_size=6, patch_drop_rate=0.5), []
    for side in (24, 48):
        with torch.profiler.profile(profile_memory=True) as profile:
            MODES[mode](model, side).sum().backward()
        peaks.append(max(event.cpu_memory_usage for event in profile.events() if event.name.startswith("aten::")))
    assert 3 * peaks[0] < peaks[1] < 4.5 * peaks[0]
