"""Start new bias tables where they make a student spread its attention over the offsets as its teacher does."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from ..layers.bias import RelativeBias
from ..layout.layout import grid_layout
from ..layout.offsets import table_index
from ..models.backbone import Backbone, blocks_in

_ROUNDS = 12
_FLOOR = 1e-6  # of the weight on an offset, so that one which nobody attends to gets a finite bias


@torch.no_grad()
def fit_tables(student: Backbone, teacher: Backbone, images: Tensor) -> None:
    """Iterative scaling, which needs no gradients. Each block is fitted on the outputs of the fitted ones before it."""
    grid, biases = list(student.patch_embed.grid_size), tables_of(student)
    num_prefix = blocks_in(student)[0].attn.num_prefix_tokens
    entries = table_index(grid_layout(images, grid, num_prefix, None, None)).flatten()
    targets: dict[int, Tensor] = {}

    def by_entry(weights: Tensor) -> Tensor:
        """(images, heads, queries, keys) -> (heads, entries)."""
        pairs = weights.mean(dim=0).flatten(1)
        count = 3 + biases[0].table[0].numel()
        return pairs.new_full((len(pairs), count), _FLOOR).index_add_(1, entries, pairs)

    def record(block: int, weights: Tensor) -> Tensor:
        targets[block] = by_entry(weights)
        return weights

    def fit(block: int, weights: Tensor) -> Tensor:
        bias, weights = biases[block], weights.clone()
        for _ in range(_ROUNDS):
            ratio = targets[block] / by_entry(weights)
            weights *= ratio[:, entries].view(weights.shape[1:])
            weights /= weights.sum(dim=-1, keepdim=True)
            bias.table.add_(ratio[:, 2:-1].log().view_as(bias.table))
            if bias.prefix is not None:
                bias.prefix.add_(ratio[:, [-1, 0, 1]].log())
        return weights

    for model, step in ((teacher, record), (student, fit)):
        with _editing_weights(model, step):
            model.forward_features(images[:, : model.in_chans])


def tables_of(model: Backbone) -> list[RelativeBias]:
    """One for each block."""
    return [module for module in model.modules() if isinstance(module, RelativeBias)]


@contextmanager
def _editing_weights(model: Backbone, edit: Callable[[int, Tensor], Tensor]) -> Iterator[None]:
    with ExitStack() as undo:
        for index, block in enumerate(blocks_in(model)):
            undo.callback(setattr, block.attn, "fused_attn", block.attn.fused_attn)
            block.attn.fused_attn = False
            hook = partial(lambda index, _, inputs: edit(index, *inputs), index)
            undo.enter_context(block.attn.attn_drop.register_forward_pre_hook(hook))
        yield
