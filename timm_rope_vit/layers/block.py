"""The residual block of both backbones."""

from collections.abc import Callable
from typing import Any

from timm.layers import DropPath, LayerScale
from torch import Tensor, nn

from ..ops.layout import Layout


class Block(nn.Module):
    """Attention and an MLP, each added to its input: a ViT's (batch, tokens, dim), or a Swin's map."""

    def __init__(
        self,
        dim: int,
        attn: nn.Module,
        mlp: nn.Module,
        norm_layer: Callable[..., nn.Module],
        init_values: float | None = None,
        drop_path: float = 0.0,
        post_norm: bool = False,
        **dd: Any,
    ) -> None:
        super().__init__()
        self.post_norm = post_norm
        self.norm1 = norm_layer(dim, **dd)
        self.attn = attn
        self.ls1 = LayerScale(dim, init_values, **dd) if init_values else nn.Identity()
        self.drop_path1 = DropPath(drop_path) if drop_path > 0 else nn.Identity()
        self.norm2 = norm_layer(dim, **dd)
        self.mlp = mlp
        self.ls2 = LayerScale(dim, init_values, **dd) if init_values else nn.Identity()
        self.drop_path2 = DropPath(drop_path) if drop_path > 0 else nn.Identity()

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        if self.post_norm:
            x = x + self.drop_path1(self.ls1(self.norm1(self.attn(x, layout=layout))))
            return x + self.drop_path2(self.ls2(self.norm2(self.mlp(x))))
        x = x + self.drop_path1(self.ls1(self.attn(self.norm1(x), layout=layout)))
        return x + self.drop_path2(self.ls2(self.mlp(self.norm2(x))))
