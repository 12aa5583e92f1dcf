"""timm's MLP, without its second hidden tensor in inference."""

import timm.layers
import torch
from timm.layers import GELU
from torch import Tensor

from ..ops.eager import allows_fast_paths, has_hooks, is_plain


class Mlp(timm.layers.Mlp):
    """The hidden tensor is a block's largest, so applying GELU to it in place saves time and peak memory."""

    def forward(self, x: Tensor) -> Tensor:
        x = self.fc1(x)
        if not torch.jit.is_scripting() and self._may_overwrite(x):
            x = torch.ops.aten.gelu_(x)
        else:
            x = self.act(x)
        return self.drop2(self.fc2(self.norm(self.drop1(x))))

    @torch.jit.unused
    def _may_overwrite(self, hidden: Tensor) -> bool:
        if not allows_fast_paths(hidden) or hidden.requires_grad:
            return False
        return type(self.act) is GELU and is_plain(self.fc1) and not has_hooks(self.act)
