import os
import random

import oracles
import pytest
import torch
from support import gradients, python
from torch.testing import assert_close

from timm_rope_vit import set_attention_backend
from timm_rope_vit.ops.rotation import rotate_qk, rotate_qk_

KERNELS = [
    ("cpu", "torch"),
    pytest.param("cpu", "triton", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="runs interpreted")),
    pytest.param("cuda", "torch", marks=pytest.mark.cuda),
    pytest.param("cuda", "triton", marks=pytest.mark.cuda),
]


def random_case(seed, device="cpu"):
    draw = random.Random(seed)
    batch, patches, heads, pairs, prefix = (draw.randint(*r) for r in ((1, 3), (1, 9), (1, 5), (1, 12), (0, 3)))
    qkv = torch.randn(batch, prefix + patches, 3, heads, 2 * pairs, device=device)
    angles = 20 * torch.randn(draw.choice((1, batch)), patches, draw.choice((1, heads)), pairs, device=device)
    return qkv, angles, prefix


def select(rotation):
    if rotation == "triton":
        pytest.importorskip("triton")
    set_attention_backend(rotation=rotation)


@pytest.mark.parametrize("seed", range(5))
def test_reference_follows_the_formula(seed):
    qkv, angles, prefix = random_case(seed)
    expected = qkv.double()
    for b, sample in enumerate(angles.double().expand(len(qkv), -1, -1, -1)):
        for n, angle in enumerate(sample, prefix):
            for part in (0, 1):
                expected[b, n, part] = oracles.turn(expected[b, n, part], angle)
    assert_close(torch.stack(rotate_qk(qkv, angles, prefix), 2), expected.float())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("device", "rotation"), KERNELS)
def test_in_place_matches_the_reference_with_gradients(device, rotation, dtype):
    select(rotation)
    for seed in range(8):
        qkv, angles, prefix = random_case(seed, device)
        leaves = [qkv.to(dtype).requires_grad_(), angles.to(torch.promote_types(dtype, torch.float32)).requires_grad_()]
        expected = torch.stack(rotate_qk(*(leaf.double() for leaf in leaves), prefix))
        actual = torch.stack(rotate_qk_(leaves[0].clone(), leaves[1], prefix))
        assert actual.dtype == dtype
        for got, want in zip(
            (actual, *gradients(actual, leaves)), (expected, *gradients(expected, leaves)), strict=True
        ):
            assert_close(
                got.double(), want.double(), rtol=0, atol=8 * torch.finfo(dtype).eps * (1 + want.abs().max().item())
            )


@pytest.mark.parametrize(("device", "rotation"), KERNELS)
def test_in_place_returns_views_and_keeps_no_copy(device, rotation):
    select(rotation)
    qkv, angles, prefix = random_case(0, device)
    qkv, saved = qkv.requires_grad_().clone(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        outputs = rotate_qk_(qkv, angles.requires_grad_(), prefix)
    storages = {t.untyped_storage().data_ptr() for t in (*outputs, *saved)}
    assert storages == {qkv.untyped_storage().data_ptr(), angles.untyped_storage().data_ptr()}


def test_backward_leaves_the_incoming_gradients_alone():
    qkv, angles, prefix = random_case(1)
    outputs = rotate_qk_(qkv.requires_grad_().clone(), angles, prefix)
    incoming = [torch.ones_like(output) for output in outputs]
    torch.autograd.backward(outputs, incoming)
    assert all((gradient == 1).all() for gradient in incoming)


@pytest.mark.parametrize(("device", "rotation"), KERNELS)
def test_more_than_65535_windows(device, rotation):
    select(rotation)
    qkv, angles = torch.randn(66_000, 1, 3, 1, 4, device=device), torch.randn(1, 1, 1, 2, device=device)
    assert_close(rotate_qk_(qkv.clone(), angles, 0), rotate_qk(qkv, angles, 0))


@pytest.mark.cuda
def test_triton_never_waits_for_the_gpu():
    select("triton")
    qkv, angles, prefix = random_case(0, "cuda")
    leaves = [qkv.requires_grad_(), angles.requires_grad_()]
    expected = torch.autograd.grad(torch.stack(rotate_qk(*leaves, prefix)).sum(), leaves)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = torch.autograd.grad(torch.stack(rotate_qk_(qkv.clone(), angles, prefix)).sum(), leaves)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_triton_kernel_compiles_for_sm_90(tmp_path):
    pytest.importorskip("triton")
    code = """
import triton
from triton.backends.compiler import GPUTarget
from timm_rope_vit.ops.rotation_triton import turn_kernel

for grad in (False, True):
    constants = dict(HEADS=6, PAIRS=24, ROW_BLOCK=32, PAIR_BLOCK=32, ANGLE_GRAD=grad)
    pointers = dict(qkv="*bf16", angles="*fp32", rotated="*bf16", grad_angles="*fp32")
    if not grad:
        constants |= dict(rotated=None, grad_angles=None)
    signature = dict.fromkeys(turn_kernel.arg_names, "i32") | pointers | dict.fromkeys(constants, "constexpr")
    kernel = triton.compile(triton.compiler.ASTSource(turn_kernel, signature, constants), GPUTarget("cuda", 90, 32))
    print("sm_90" in kernel.asm["ptx"] and len(kernel.asm["cubin"]) > 0)
"""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    assert python(code, env=environment).split() == ["True", "True"]
