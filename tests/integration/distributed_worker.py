"""Run under torchrun with two processes: DDP and FSDP2 must give one process's gradients."""

import copy

import torch
import torch.distributed as dist
from support import TINY, small
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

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
dist.destroy_process_group()
