"""xformers' real wrapper, validation and autograd, with its CUTLASS kernels swapped for plain torch."""

from functools import partial

import pytest
import torch


def install(monkeypatch):
    ops = pytest.importorskip("xformers.ops")
    from xformers.ops.fmha import common, cutlass

    def compute(q, k, v, bias, inputs, seed):
        logits = torch.einsum("bqhd,bkhd->bhqk", q, k) * inputs.scale_float
        weights = (logits if bias is None else logits + bias).softmax(-1)
        kept = torch.rand(weights.shape, generator=torch.Generator().manual_seed(int(seed))) >= inputs.p
        return torch.einsum("bhqk,bkhd->bqhd", weights * kept / (1 - inputs.p), v)

    class OnCpu:
        SUPPORTED_DEVICES = frozenset({"cpu"})

        @classmethod
        def not_supported_reasons(cls, inp):
            return [reason for reason in super().not_supported_reasons(inp) if "A100" not in reason]

    class Forward(OnCpu, cutlass.FwOp):
        @classmethod
        def apply(cls, inp, needs_gradient):
            seed = torch.randint(2**31, ())
            out = compute(inp.query, inp.key, inp.value, inp.attn_bias, inp, seed)
            return out, common.Context(lse=torch.zeros(out.shape[0], *out.shape[2:0:-1]), out=out, rng_state=seed)

    class Backward(OnCpu, cutlass.BwOp):
        @classmethod
        def apply(cls, ctx, inp, grad):
            assert not cls.not_supported_reasons(inp)
            given = [t for t in (inp.query, inp.key, inp.value, inp.attn_bias) if t is not None]
            leaves = [t.detach().requires_grad_() for t in given]
            with torch.enable_grad():
                out = compute(*(leaves + [None])[:4], inp, ctx.rng_state)
            return common.Gradients(*torch.autograd.grad(out, leaves, grad))

    real = ops.memory_efficient_attention
    monkeypatch.setattr(ops, "memory_efficient_attention", partial(real, op=(Forward, Backward)))
