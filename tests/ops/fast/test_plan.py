"""What the chooser says for devices that this machine may lack, and that models really take what it says."""

import itertools

import pytest
import torch
from support import TINY, gradients, small
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from timm_rope_vit import Attention, MixedRope, RelativeBias, set_attention_backend
from timm_rope_vit.ops.fast.plan import BUDGET, CPU_BUDGET, Facts, KernelPlan, choose_plan

PLAIN = Facts("auto", "torch", False, "cuda", False, 8, 197, 6, False, False, False)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, KernelPlan("complex", "sdpa")),
        ({"is_16_bit": True}, KernelPlan("real", "sdpa")),
        ({"backend": "xformers"}, KernelPlan("complex", "xformers")),
        ({"is_compiling": True, "trains_qkv": True}, KernelPlan("formula", "sdpa")),
        ({"is_compiling": True, "rotation": "triton"}, KernelPlan("triton", "sdpa")),
        ({"trains_qkv": True, "trains_bias": True}, KernelPlan("complex", "sdpa", adds_second_order=True)),
        ({"device": "cpu", "trains_qkv": True, "trains_bias": True}, KernelPlan("complex", "float32")),
        ({"device": "cpu", "trains_qkv": True, "is_16_bit": True, "tokens": 49}, KernelPlan("complex", "float32")),
        (
            {"device": "cpu", "trains_bias": True, "is_16_bit": True, "is_native_bf16": True},
            KernelPlan("complex", "math"),
        ),
        ({"device": "cpu", "sequences": 66_000}, KernelPlan("complex", "sdpa")),
        ({"bias_size": BUDGET, "tokens": 4097}, KernelPlan("complex", "sdpa")),
        ({"device": "cpu", "bias_size": 1, "tokens": 4097}, KernelPlan("complex", "sdpa", CPU_BUDGET)),
        ({"bias_size": 1, "bias_gradient_size": 5 * BUDGET}, KernelPlan("complex", "sdpa", BUDGET)),
        (
            {"is_16_bit": True, "trains_qkv": True, "has_bias": True, "tile_keys": 576},
            KernelPlan("real", "sdpa_without_cudnn", adds_second_order=True),
        ),
        ({"is_16_bit": True, "trains_qkv": True, "has_bias": True}, KernelPlan("real", "sdpa", adds_second_order=True)),
        ({"gathered_size": 2 * BUDGET}, KernelPlan("complex", "sdpa", BUDGET)),
        ({"gathered_size": 2 * BUDGET, "trains_qkv": True}, KernelPlan("complex", "sdpa", adds_second_order=True)),
        (
            {"device": "mps", "bias_size": 2 * BUDGET, "has_dropout": True},
            KernelPlan("formula", "sdpa", BUDGET),
        ),
    ],
)
def test_choices(changes, expected):
    assert choose_plan(PLAIN._replace(**changes)) == expected


@pytest.mark.parametrize("is_compiling", [False, True])
def test_no_fused_cuda_kernel_gets_what_crashes_it(is_compiling):
    options = {"backend": ["auto", "sdpa", "xformers"], "sequences": [8, 65_536], "bias_size": [0, 2 * BUDGET]}
    options |= dict.fromkeys(["is_16_bit", "has_dropout", "trains_qkv", "trains_bias"], (False, True))
    for values in itertools.product(*options.values()):
        facts = PLAIN._replace(is_compiling=is_compiling, **dict(zip(options, values, strict=True)))
        plan = choose_plan(facts)
        if plan.kernel != "math":
            assert plan.splits_batch == (facts.sequences > 65_535)
            assert not (plan.chunk_budget and plan.splits_batch)
            assert plan.chunk_budget or facts.trains_qkv or not facts.trains_bias  # chunks have their own backward pass


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("name", TINY)
def test_a_model_takes_the_fast_paths(name):
    model = small(name)
    with torch.no_grad(), Operators() as seen:
        model(torch.randn(2, 3, 104, 104))
    blocks = 4 if name.startswith("swin") else 2
    kernel = "attend_in_chunks" if name == "vit_relbias_tiny" else "_scaled_dot_product_flash_attention_for_cpu"
    assert seen.names.count(kernel) == blocks
    assert seen.names.count("complex") == blocks * ("rope" in name)
    assert "_softmax" not in seen.names


@pytest.mark.parametrize(("batch", "trains", "is_split"), [(32, True, True), (32, False, False), (1, True, False)])
def test_the_budget_counts_the_gradient_that_each_image_gives_a_shared_bias(batch, trains, is_split):
    """ViT-B at 1024 px: its bias fits the budget, but at batch 32 that gradient would take 12.9 GB."""
    layer = Attention(768, 12, num_prefix_tokens=1, rel_bias=RelativeBias(12, 64, True, "meta"), device="meta")
    layer.rel_bias.requires_grad_(trains)
    with Operators() as seen:
        layer(torch.empty(batch, 4097, 768, device="meta"), (64, 64))
    assert ("attend_in_chunks" in seen.names) == is_split


@pytest.mark.parametrize("name", ["vit_relbias_tiny", "swin_relbias_tiny"])
def test_what_blocks_share_is_made_once_per_pass(name):
    """Indices and masks come from comparisons and aranges, of which more blocks must need no more."""
    counts = []
    for depth in (2, 4):
        model = small(name, rope="axial", **{"depths": [depth, depth]} if "swin" in name else {"depth": depth})
        with Operators() as seen:
            model(torch.randn(2, 3, 16, 16))
        counts.append(sum(map(seen.names.count, ("arange", "eq", "lt", "where", "sub"))))
    assert counts[0] == counts[1] > 0


def compiled_calls(layer, *inputs):
    """The calls that `torch.compile` records, by name."""
    calls = []

    def backend(graph, example):
        calls.extend(str(node.target) for part in graph.modules() for node in part.graph.nodes)
        return graph

    torch.compiler.reset()
    return torch.compile(layer, backend=backend, fullgraph=True)(*inputs), " ".join(calls)


@pytest.fixture
def as_on_cuda(monkeypatch):
    monkeypatch.setattr(
        "timm_rope_vit.ops.fast.attention.choose_plan", lambda facts: choose_plan(facts._replace(device="cuda"))
    )


def test_compile_splits_a_batch_that_cuda_cannot_launch(as_on_cuda):
    layer, x = Attention(4, 1), torch.randn(66_000, 2, 4)
    y, calls = compiled_calls(layer, x, (1, 2))
    assert calls.count("scaled_dot_product_attention") == 2
    assert_close(y[-3:], layer(x[-3:], (1, 2)))


def test_compile_keeps_a_bias_that_trains_alone_from_cudas_kernel(as_on_cuda):
    layer = Attention(4, 1, rel_bias=RelativeBias(1, 2)).requires_grad_(False)
    layer.rel_bias.requires_grad_()
    assert "scaled_dot_product_attention" not in compiled_calls(layer, torch.randn(2, 4, 4), (2, 2))[1]


@pytest.mark.parametrize(("tokens", "may_use_cudnn"), [(64, False), (65, True)])
def test_masked_training_avoids_cudnn_where_it_gives_nan(as_on_cuda, tokens, may_use_cudnn, monkeypatch):
    layer, x = Attention(8, 1).bfloat16(), torch.randn(1, tokens, 8).bfloat16()
    inputs = x, (1, tokens), torch.arange(tokens) > 0
    compiled, _ = compiled_calls(layer, *inputs)
    sdpa, enabled = torch.nn.functional.scaled_dot_product_attention, []

    def spy(*args, **kwargs):
        enabled.append(torch.backends.cuda.cudnn_sdp_enabled())
        return sdpa(*args, **kwargs)

    monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", spy)
    assert_close(layer(*inputs), compiled)
    assert enabled == [may_use_cudnn]


@pytest.mark.skipif(torch.cuda.is_available(), reason="runs interpreted")
def test_compile_keeps_the_triton_rotation_and_the_chunks():
    pytest.importorskip("triton")
    layer, x = Attention(8, 1, rope=MixedRope(8, 1), rel_bias=RelativeBias(1, 3)), torch.randn(1, 650, 8)
    expected = layer(x, (26, 25))
    set_attention_backend(rotation="triton")
    y, calls = compiled_calls(layer, x, (26, 25))
    assert "timm_rope_vit.rotate" in calls
    assert "timm_rope_vit.attend_in_chunks" in calls
    assert_close((y, *gradients(y, layer.parameters())), (expected, *gradients(expected, layer.parameters())))


def test_indices_are_checked_without_reading_them_on_the_host():
    with FakeTensorMode():  # reading a fake tensor's value raises
        layer = Attention(8, 1, rope=MixedRope(8, 1), rel_bias=RelativeBias(1, 3))
        assert layer(torch.zeros(2, 4, 8), (3, 3), keep_indices=torch.zeros(2, 4).long()).shape == (2, 4, 8)
