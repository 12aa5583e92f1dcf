"""A gather that takes no row twice, so that its backward pass is the inverse gather, not a sum by atomic adds."""

from typing import Any

import torch
from torch import Tensor

from ...system.modes import current_mode, is_dynamic


@torch.jit.unused
def permute_rows(x: Tensor, index: Tensor, zeroed: Tensor | None, inverse: Tensor, unused: Tensor | None) -> Tensor:
    if x.requires_grad:
        return _Permutation.apply(x, index, zeroed, inverse, unused)
    return _gather(x, index, zeroed)


class _Permutation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, index: Tensor, zeroed: Tensor | None, inverse: Tensor, unused: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(inverse, unused)
        return _gather(x, index, zeroed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inverse, unused = ctx.saved_tensors
        return _gather(grad, inverse, unused), None, None, None, None


def _gather(x: Tensor, index: Tensor, zeroed: Tensor | None) -> Tensor:
    # Inductor's CPU back end takes minutes to simplify a gather of dynamic size in each kernel that it joins.
    if x.is_cpu and current_mode() == "compile" and is_dynamic([index.shape[0]]):
        return _opaque_rows(x, index, zeroed)
    return _rows(x, index, zeroed)


def _rows(x: Tensor, index: Tensor, zeroed: Tensor | None) -> Tensor:
    # Only along the first axis does a CPU use threads and strides.
    if x.is_cpu and current_mode() == "eager" and x.shape[0] == 1:
        y = x.squeeze(0).index_select(0, index)[None]
    else:
        y = x.index_select(1, index)
    return y if zeroed is None else y.masked_fill(zeroed, 0.0)


_opaque_rows = torch.library.custom_op("timm_rope_vit::gather_rows", _rows, mutates_args=())
_opaque_rows.register_fake(_rows)
