import pytest
import torch
from support import gradients, sharpen
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from timm_rope_vit import Attention, RelativeBias
from timm_rope_vit.layers.bias import DecomposedBias
from timm_rope_vit.ops import blockwise
from timm_rope_vit.ops.attention import attention_logits
from timm_rope_vit.ops.layout import grid_layout, within_reach
from timm_rope_vit.ops.position import Position, position_terms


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
def test_a_large_grid_neither_makes_nor_keeps_a_tokens_by_tokens_tensor(case):
    tokens, saved = 1 + 48 * 48, {}

    def record(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    attn, x = layer((48, 48), attn_drop=0.1 * ("dropout" in case)).train(), torch.randn(1, tokens, 8)
    attn.rel_bias = {"decomposed": DecomposedBias(8, 48), "windows": None}.get(case, attn.rel_bias)
    layout = within_reach(grid_layout(x, [48, 48], 1, None, None), [24 if case == "windows" else 48] * 2, x)
    with LargestAllocation() as largest:
        with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
            y = attn(x, layout=layout)
        y.sum().backward()
    assert 30 * tokens < largest.elements < tokens**2 / 5
    assert (
        sum(tensor.untyped_storage().nbytes() // 4 for tensor in saved.values())
        < (500 if case == "decomposed" else 150) * tokens
    )


def test_blocks_replay_their_dropout_in_the_backward_pass():
    attn = layer((26, 25), attn_drop=0.3).double().train()
    x, direction = torch.randn(2, 1, 651, 8, dtype=torch.float64)

    def loss(x):
        torch.manual_seed(1)
        return attn(x, (26, 25)).square().sum()

    (gradient,) = torch.autograd.grad(loss(x.requires_grad_()), x)
    assert_close((gradient * direction).sum(), (loss(x + 1e-6 * direction) - loss(x - 1e-6 * direction)) / 2e-6)


def test_blocks_match_the_dense_bias_under_autocast():
    attn, x = layer((26, 25)), torch.randn(2, 651, 8)
    with torch.autocast("cpu", torch.bfloat16):
        blocks = attn(x, (26, 25))
    dense = attn(x, (26, 25), attn_mask=torch.ones(1, dtype=torch.bool))
    assert blocks.dtype == torch.bfloat16
    with torch.inference_mode():
        assert_close(attn(x, (26, 25)), dense.detach())
    pairs = zip(
        (blocks, *gradients(blocks, attn.parameters())), (dense, *gradients(dense, attn.parameters())), strict=True
    )
    for got, want in pairs:
        assert_close(got.float(), want, rtol=0, atol=0.05 * (1 + want.abs().max().item()))


@pytest.mark.parametrize("table_heads", [1, 3])
def test_blocks_too_large_for_all_heads_match_the_dense_bias(table_heads, monkeypatch):
    monkeypatch.setattr(blockwise, "_MAX_CPU_BLOCK_BYTES", 2 * 4 * 200 * 651)  # two heads, then the third
    shapes = [(2, 651, 3, 4)] * 3 + [(table_heads, 51, 49), (table_heads, 3)]
    q, k, v, table, prefix = inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    layout = grid_layout(q, [26, 25], 1, None, None)
    positions = [position_terms(layout, None, table, prefix, None) for _ in range(2)]
    blocks = blockwise.attend_in_blocks(q, k, v, positions[0], layout, 0.5, 0.0, "sdpa")
    weights = attention_logits(torch.stack((q, k, v), dim=2), positions[1], layout, 0.5).softmax(dim=-1)
    dense = torch.einsum("bhqk,bkhd->bqhd", weights, v)
    assert_close((blocks, *gradients(blocks, inputs)), (dense, *gradients(dense, inputs)))


@pytest.mark.parametrize(
    ("term", "extents", "reach", "dropout"),
    [
        ((1, 2, 3 + 5 * 7), None, [], 0.25),
        ((2, 2, 13, 3 + 4), None, [2, 3], 0.0),
        ((2, 2, 3 + 5 * 7), torch.tensor([[3, 2], [2, 4]]), [], 0.0),
    ],
)
def test_the_operators_pass_opcheck(term, extents, reach, dropout):
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(2, 13, 2, 4)] * 3 + [term]]
    options = (torch.tensor(7) if dropout else None, extents, [3, 4], reach, 0.5, dropout)
    torch.library.opcheck(torch.ops.timm_rope_vit.attend_in_blocks, (inputs, *options, "sdpa"))
    detached = [tensor.detach() for tensor in inputs]
    torch.library.opcheck(torch.ops.timm_rope_vit.attend_in_blocks_backward, (detached[0], detached, *options))


def test_blocks_drop_their_share_and_need_no_devices_random_state(monkeypatch):
    monkeypatch.delattr("torch.utils.checkpoint.get_device_states")  # it fails on MPS
    monkeypatch.delattr("torch.random.fork_rng")
    q, v = torch.zeros(8, 32, 4, 32), torch.eye(32)[:, None].repeat(8, 1, 4, 1).requires_grad_()
    position, layout = Position(table=torch.zeros(1, 1, 3 + 7 * 15)), grid_layout(q, [4, 8], 0, None, None)
    weights = blockwise.attend_in_blocks(q, q, v, position, layout, 1.0, 0.25, "sdpa")
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert_close(weights.max(), torch.tensor(1 / 32 / 0.75))
    assert_close(torch.autograd.grad(weights.sum(), v)[0][..., 0], weights.sum(dim=1).transpose(1, 2))
