"""Train a student's matrices through updates of low rank, so that its difference from the teacher is a small file."""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..formats.format import State
from ..formats.updates import updated_matrix
from ..models.backbone import Backbone, blocks_in

_PARAMETRIZED = ".parametrizations.weight."  # torch's part of the keys, before "original" or "0.up"


class LowRankUpdate(nn.Module):
    """A parametrization of a linear layer's weight, which starts by adding nothing."""

    def __init__(self, weight: Tensor, rank: int, basis: Tensor | None) -> None:
        super().__init__()
        outputs, inputs = weight.shape
        bound = inputs**-0.5
        self.up = nn.Parameter(weight.new_zeros(outputs, rank))
        self.down = nn.Parameter(torch.empty(rank, inputs).uniform_(-bound, bound).to(weight))
        self.basis = None if basis is None else nn.Parameter(basis)

    def forward(self, weight: Tensor) -> Tensor:
        return updated_matrix(weight, self.up, self.down, self.basis)


@torch.no_grad()
def limit_rank(student: Backbone, teacher: Backbone, rank: int) -> None:
    """Freeze the stem's kernel, the head and the blocks' matrices, and give each of the last an update."""
    student.patch_embed.proj.weight.requires_grad_(False)
    student.get_classifier().requires_grad_(False)
    for block, source_block in zip(blocks_in(student), blocks_in(teacher), strict=True):
        for name, layer in list(block.named_modules()):
            if not isinstance(layer, nn.Linear):
                continue
            source = source_block.get_parameter(f"{name}.weight")
            is_fitted = not torch.equal(layer.weight, source)  # only the fit of RoPE changes a matrix
            basis = _change_of_basis(source, layer.weight, block.attn.head_dim) if is_fitted else None
            layer.weight.requires_grad_(False).copy_(source)
            parametrize.register_parametrization(layer, "weight", LowRankUpdate(source, rank, basis))


def update_of(student: Backbone, source: State) -> State:
    """What `save_update` takes: the factors of each matrix, and the change in every other tensor."""
    update = {}
    for key, tensor in student.state_dict().items():
        layer, is_parametrized, part = key.partition(f"{_PARAMETRIZED}0.")
        if is_parametrized:
            update[f"{layer}.weight:{part}"] = tensor
        elif _PARAMETRIZED not in key and (change := tensor - source.get(key, 0)).any():
            update[key] = change
    return update


def _change_of_basis(source: Tensor, fitted: Tensor, head_dim: int) -> Tensor:
    """For each head's q and k, the matrix that turns its rows of `source` into those of `fitted`."""
    before, after = (qkv.cpu().double().unflatten(0, (3, -1, head_dim))[:2].flatten(0, 1) for qkv in (source, fitted))
    return (after @ before.pinverse()).to(source)
