"""The residual block of both backbones."""

from collections.abc import Callable, Iterator

from timm.layers import DropPath
from torch import Tensor, nn

from ..layout.layout import Layout
from .attention import Attention
from .encoding import Encoding

Layer = Callable[[], nn.Module]


class Block(nn.Module):
    """Attention and an MLP, each added to its input: a ViT's (batch, tokens, dim), or a Swin's map."""

    def __init__(
        self, attn: Attention, mlp: nn.Module, norm: Layer, scale: Layer, drop_path: float, post_norm: bool = False
    ) -> None:
        super().__init__()
        self.post_norm = post_norm
        self.norm1 = norm()
        self.attn = attn
        self.ls1 = scale()
        self.drop_path1 = DropPath(drop_path) if drop_path > 0 else nn.Identity()
        self.norm2 = norm()
        self.mlp = mlp
        self.ls2 = scale()
        self.drop_path2 = DropPath(drop_path) if drop_path > 0 else nn.Identity()

    def start_as_identity(self) -> None:
        """A norm after a branch undoes its small starting weights, unless a layer scale follows."""
        if self.post_norm and isinstance(self.ls1, nn.Identity):
            nn.init.zeros_(self.get_parameter("norm1.weight"))
            nn.init.zeros_(self.get_parameter("norm2.weight"))

    def users_modules(self) -> Iterator[nn.Module]:
        """The modules of the user's own encodings, which initialise themselves. Each parent follows its children."""
        for encoding in (self.attn.rope, self.attn.rel_bias):
            if encoding is not None and not isinstance(encoding, Encoding):
                yield from reversed(list(encoding.modules()))

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        if self.post_norm:
            x = x + self.drop_path1(self.ls1(self.norm1(self.attn(x, layout=layout))))
            return x + self.drop_path2(self.ls2(self.norm2(self.mlp(x))))
        x = x + self.drop_path1(self.ls1(self.attn(self.norm1(x), layout=layout)))
        return x + self.drop_path2(self.ls2(self.mlp(self.norm2(x))))
