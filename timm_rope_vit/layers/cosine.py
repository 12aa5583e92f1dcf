"""SwinV2's cosine attention, as a step between q and k and their product."""

import math

import torch
from torch import Tensor, nn

from ..system.modes import leaf
from .checks import Device


class Cosine(nn.Module):
    """Make each logit the cosine of q and k, times a learned factor per head of at most 100."""

    def __init__(self, num_heads: int, device: Device = None, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.logit_scale = nn.Parameter(torch.empty(num_heads, 1, device=device, dtype=dtype))
        self.reset_parameters()

    def forward(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        factor = self.logit_scale.clamp(max=math.log(100)).exp()
        return (q * (factor / _length(q))).to(q.dtype), (k / _length(k)).to(k.dtype)

    def reset_parameters(self) -> None:
        nn.init.constant_(self.logit_scale, math.log(10))


class FixedKeyBias(nn.Linear):
    """A `qkv` that does not learn k's bias. SwinV2 has none, and a cosine, unlike a product, would not cancel it."""

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.bias.chunk(3)
        return nn.functional.linear(x, self.weight, torch.cat((q, k.detach(), v)))


@leaf
def _length(x: Tensor) -> Tensor:
    x = x.float() if x.dtype == torch.float16 else x  # the floor, which padding needs, would round to zero
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp(min=1e-12)
