"""Train a student's matrices through updates of low rank, which cannot overfit a few photos and make a small file."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ..formats.updates import updated_matrix
from ..models.backbone import Backbone, blocks_in


class LowRankLinear(nn.Module):
    """A frozen matrix and its update, as in `updated_matrix`.

    The update acts on the activations. That spares the gradient of the whole matrix, a third of a step's work.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, rank: int, basis: Tensor | None) -> None:
        super().__init__()
        outputs, inputs = weight.shape
        bound = inputs**-0.5
        self.weight, self.bias = nn.Parameter(weight, requires_grad=False), bias
        self.up = nn.Parameter(weight.new_zeros(outputs, rank))
        self.down = nn.Parameter(torch.empty(rank, inputs).uniform_(-bound, bound).to(weight))
        self.basis = None if basis is None else nn.Parameter(basis)

    def forward(self, x: Tensor) -> Tensor:
        y = F.linear(x, self.weight)
        if self.basis is not None:
            heads, head_dim, _ = self.basis.shape
            qk, v = y.tensor_split([heads * head_dim], dim=-1)
            qk = rearrange(qk, "image token (head c) -> head (image token) c", head=heads) @ self.basis.mT
            qk = rearrange(qk, "head (image token) c -> image token (head c)", image=len(x))
            y = torch.cat((qk, v), dim=-1)
        return y + F.linear(F.linear(x, self.down), self.up, self.bias)

    @torch.no_grad()
    def merged(self) -> nn.Linear:
        outputs, inputs = self.weight.shape
        linear = nn.Linear(inputs, outputs, device="meta")
        linear.weight = nn.Parameter(updated_matrix(self.weight, self.up, self.down, self.basis))
        linear.register_parameter("bias", self.bias)  # type: ignore[arg-type]
        return linear.train(self.training)


@torch.no_grad()
def limit_rank(student: Backbone, teacher: Backbone, rank: int) -> None:
    """Freeze the stem's kernel, the head and the blocks' matrices, and give each of the last an update."""
    student.patch_embed.proj.weight.requires_grad_(False)
    student.get_classifier().requires_grad_(False)
    for block, source_block in zip(blocks_in(student), blocks_in(teacher), strict=True):
        for name, layer in list(block.named_modules()):
            if type(layer) is not nn.Linear or ".rel_bias." in name:
                continue
            source = source_block.get_parameter(f"{name}.weight")
            is_fitted = not torch.equal(layer.weight, source)  # only the fit of RoPE changes a matrix
            basis = _change_of_basis(source, layer.weight, block.attn.head_dim) if is_fitted else None
            block.set_submodule(name, LowRankLinear(source.clone(), layer.bias, rank, basis))


def merge_updates(student: Backbone) -> None:
    """Make it an ordinary model again."""
    for name, layer in list(student.named_modules()):
        if isinstance(layer, LowRankLinear):
            student.set_submodule(name, layer.merged())
    student.requires_grad_(True)


def _change_of_basis(source: Tensor, fitted: Tensor, head_dim: int) -> Tensor:
    """For each head's q and k, the matrix that turns its rows of `source` into those of `fitted`."""
    before, after = (qkv.cpu().double().unflatten(0, (3, -1, head_dim))[:2].flatten(0, 1) for qkv in (source, fitted))
    return (after @ before.pinverse()).to(source)
