import os
import random

import oracles
import pytest
import torch
from support import gradients, python
from torch.testing import assert_close

from timm_rope_vit.ops.attention import rotate_pairs
from timm_rope_vit.ops.fast.rotation import _rotations, rotate

KERNELS = [
    ("cpu", "complex"),
    ("cpu", "real"),
    pytest.param(("cpu", "triton"), marks=pytest.mark.skipif(torch.cuda.is_available(), reason="runs interpreted")),
    pytest.param(("cuda", "complex"), marks=pytest.mark.cuda),
    pytest.param(("cuda", "real"), marks=pytest.mark.cuda),
    pytest.param(("cuda", "triton"), marks=pytest.mark.cuda),
]


@pytest.fixture(params=KERNELS, ids=lambda case: "-".join(case))
def where(request):
    if request.param[1] == "triton":
        pytest.importorskip("triton")
    return request.param


def random_case(seed, device="cpu", dtype=torch.float32):
    """A packed qkv, and its angles."""
    draw = random.Random(seed)
    batch, tokens, heads, pairs = (draw.randint(*r) for r in ((1, 3), (1, 9), (1, 5), (1, 12)))
    qkv = torch.randn(batch, tokens, 3, heads, 2 * pairs, device=device).to(dtype).requires_grad_()
    angles = 20 * torch.randn(draw.choice((1, batch)), tokens, draw.choice((1, heads)), pairs, device=device)
    return qkv, angles.to(torch.promote_types(dtype, torch.float32)).requires_grad_()


@pytest.mark.parametrize("seed", range(5))
def test_reference_follows_the_formula(seed):
    qkv, angles = random_case(seed, dtype=torch.float64)
    *turned, v = rotate_pairs(qkv, angles)
    assert torch.equal(v, qkv[:, :, 2])
    for x, actual in zip(qkv.unbind(2)[:2], turned, strict=True):
        for b, sample in enumerate(angles.expand(len(x), -1, -1, -1)):
            assert_close(actual[b], torch.stack([oracles.turn(x[b, n], angle) for n, angle in enumerate(sample)]))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_each_kernel_matches_the_reference_with_gradients(where, dtype):
    for seed in range(8):
        inputs = random_case(seed, where[0], dtype)
        inputs[1].requires_grad_(seed % 3 > 0)
        leaves = [tensor for tensor in inputs if tensor.requires_grad]
        expected = torch.stack(rotate_pairs(*(tensor.double() for tensor in inputs)))
        actual = torch.stack(rotate(*inputs, where[1]))
        assert actual.dtype == dtype
        pairs = zip((actual, *gradients(actual, leaves)), (expected, *gradients(expected, leaves)), strict=True)
        for got, want in pairs:
            tolerance = (16 if where[1] == "real" else 8) * torch.finfo(dtype).eps * (1 + want.abs().max().item())
            assert_close(got.double(), want.double(), rtol=0, atol=tolerance)


def test_any_strides_are_served_and_no_input_is_written(where):
    storage, angles = torch.randn(2, 3, 3, 2, 9, device=where[0]), torch.randn(1, 3, 1, 2, device=where[0])
    before = storage.clone()
    for x in (
        storage[..., :4],
        storage[..., 1:5],
        storage[..., :8:2],
        storage[:1, :1, :1, :1, :1].expand(2, 3, 3, 2, 4),
    ):
        for trains in (False, True):
            assert_close(rotate(x, angles.requires_grad_(trains), where[1]), rotate_pairs(x, angles))
    assert torch.equal(storage, before)


def test_opcheck_and_second_derivatives(where):
    inputs = [tensor.detach().requires_grad_() for tensor in random_case(2, where[0], torch.float64)]
    assert torch.autograd.gradgradcheck(lambda *inputs: rotate(*inputs, where[1]), inputs, fast_mode=True)
    qkv, angles = (tensor.detach() for tensor in inputs)
    parts, rotations = list(qkv.split(1, dim=2)), _rotations(angles, qkv.dtype, where[1])
    rotated = parts[:2] if where[1] == "triton" else []
    torch.library.opcheck(torch.ops.timm_rope_vit.rotate, (parts, rotations, rotated, where[1]))


def test_more_than_65535_windows(where):
    qkv, angles = torch.randn(66_000, 1, 3, 1, 4, device=where[0]), torch.randn(1, 1, 1, 2, device=where[0])
    assert_close(rotate(qkv, angles, where[1]), rotate_pairs(qkv, angles))


@pytest.mark.cuda
def test_triton_never_waits_for_the_gpu():
    pytest.importorskip("triton")
    inputs = random_case(0, "cuda")
    expected = torch.autograd.grad(torch.stack(rotate_pairs(*inputs)).sum(), inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = torch.autograd.grad(torch.stack(rotate(*inputs, "triton")).sum(), inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.ci
def test_triton_kernel_compiles_for_sm_90(tmp_path):
    pytest.importorskip("triton")
    code = """
import triton
from triton.backends.compiler import GPUTarget
from timm_rope_vit.ops.fast.rotation_triton import rotation_kernel

strides = ("i32",) * 3
for parts, grad in ((2, False), (3, True)):
    constants = dict(PARTS=parts, HEADS=6, PAIRS=24, ROW_BLOCK=32, PAIR_BLOCK=32)
    types = dict(sources=("*bf16",) * parts, source_strides=(strides,) * parts, stacked="*bf16", angles="*fp32")
    types |= dict(angle_strides=strides, rotated=("*bf16",) * 2, rotated_strides=(strides,) * 2, grad_angles="*fp32")
    if not grad:
        constants |= dict(rotated=None, rotated_strides=None, grad_angles=None)
    signature = dict.fromkeys(rotation_kernel.arg_names, "i32") | types | dict.fromkeys(constants, "constexpr")
    kernel = triton.compile(triton.compiler.ASTSource(rotation_kernel, signature, constants), GPUTarget("cuda", 90, 32))
    print("sm_90" in kernel.asm["ptx"] and len(kernel.asm["cubin"]) > 0)
"""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    assert python(code, env=environment).split() == ["True", "True"]
