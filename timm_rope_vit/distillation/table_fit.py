"""Start new bias tables where they make a student spread its attention over the offsets as its teacher does."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..layout.layout import grid_layout
from ..layout.offsets import table_index

_ROUNDS = 12
_FLOOR = 1e-6  # of the weight on an offset, so that one which nobody attends to gets a finite bias


@torch.no_grad()
def fit_tables(student: Any, teacher: Any, images: Tensor) -> None:
    """Iterative scaling, which needs no gradients. Each block is fitted on the outputs of the fitted ones before it."""
    grid = list(student.patch_embed.grid_size)
    entries = table_index(grid_layout(images, grid, student.num_prefix_tokens, None, None)).flatten()
    targets: dict[int, Tensor] = {}

    def by_entry(weights: Tensor) -> Tensor:
        """(images, heads, queries, keys) -> (heads, entries)."""
        pairs = weights.mean(dim=0).flatten(1)
        count = 3 + student.blocks[0].attn.rel_bias.table[0].numel()
        return pairs.new_full((len(pairs), count), _FLOOR).index_add_(1, entries, pairs)

    def record(block: int, weights: Tensor) -> Tensor:
        targets[block] = by_entry(weights)
        return weights

    def fit(block: int, weights: Tensor) -> Tensor:
        bias, weights = student.blocks[block].attn.rel_bias, weights.clone()
        for _ in range(_ROUNDS):
            ratio = targets[block] / by_entry(weights)
            weights *= ratio[:, entries].view(weights.shape[1:])
            weights /= weights.sum(dim=-1, keepdim=True)
            bias.table += ratio[:, 2:-1].log().view_as(bias.table)
            if bias.prefix is not None:
                bias.prefix += ratio[:, [-1, 0, 1]].log()
        return weights

    for model, step in ((teacher, record), (student, fit)):
        with _editing_weights(model, step):
            model.forward_features(images[:, : model.in_chans])


@contextmanager
def _editing_weights(model: Any, edit: Callable[[int, Tensor], Tensor]) -> Iterator[None]:
    with ExitStack() as undo:
        for index, block in enumerate(model.blocks):
            undo.callback(setattr, block.attn, "fused_attn", block.attn.fused_attn)
            block.attn.fused_attn = False
            hook = partial(lambda index, _, inputs: edit(index, *inputs), index)
            undo.enter_context(block.attn.attn_drop.register_forward_pre_hook(hook))
        yield
