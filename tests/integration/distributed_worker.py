"""Run under torchrun with two processes: DDP and FSDP2 must give one process's gradients."""

import copy
import os
import re
import sys

import pytest
import torch
import torch.distributed as dist
from support import ROOT, TINY, small
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from timm_rope_vit import MixedRope
from timm_rope_vit.layers.block import Block


def sharded(model):
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for module in [module for module in model.modules() if isinstance(module, Block)]:
        fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


dist.init_process_group("gloo")
torch.manual_seed(0)
for name in TINY:
    model, images = small(name, abs_pos=True, rope_coords="rescaled").train(), torch.randn(4, 3, 20, 28)
    copies = {DistributedDataParallel: copy.deepcopy(model), sharded: copy.deepcopy(model)}
    model(images).square().mean().backward()
    for wrap, replica in copies.items():
        wrapped = wrap(replica)
        for _ in range(2):  # DDP reports an unused parameter only on the next step
            wrapped.zero_grad()
            wrapped(images.chunk(2)[dist.get_rank()]).square().mean().backward()
        actual = {key: p.grad.full_tensor() if wrap is sharded else p.grad for key, p in replica.named_parameters()}
        assert_close(actual, {key: p.grad for key, p in model.named_parameters()}, rtol=1e-4, atol=1e-5)
        if dist.get_rank() == 0:
            print("equal:", name, wrap.__name__)


def angles_of(model):
    """What each block's RoPE gives in a training step, whose gradients must reach its frequencies."""
    seen, ropes = [], [module for module in model.modules() if isinstance(module, MixedRope)]
    for rope in ropes:
        rope.register_forward_hook(lambda module, inputs, angles: seen.append(angles))
    model(torch.ones(2, 3, 40, 56)).float().square().mean().backward()
    assert all(rope.freqs.grad is not None for rope in ropes)
    return seen


page = (ROOT / "docs/integrations.md").read_text()
recipe = re.search(r"## FSDP2.*?```py\n(.*?)```", page, re.DOTALL)[1]
for name in ("vit_rope_mixed_tiny", "swin_rope_mixed_tiny"):
    model = small(name)
    expected = angles_of(copy.deepcopy(model))
    for replica in (copy.deepcopy(model), copy.deepcopy(model).bfloat16()):
        exec(recipe, {"model": replica})
        assert_close(angles_of(replica), expected, rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"fully_shard on each attn\.rope"):
        angles_of(fully_shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16)))
    if dist.get_rank() == 0:
        print("exact:", name)
dist.barrier()
sys.stdout.flush()
os._exit(0)  # gloo's threads may still be freeing tensors, which aborts an interpreter that is shutting down
