"""Give trained weights an encoding that they lack, for `convert` and for `pretrained=True` alike."""

from collections.abc import Sequence

import torch

from ..layers.saved_sizes import size_buffer
from .format import State

SLOTS = {"rope": ".rope.", "rel_bias": ".rel_bias.", "abs_pos": "pos_embed"}  # argument -> what its keys hold
NEUTRAL = {"rope": "mixed", "rel_bias": "table", "abs_pos": True}  # at zero, these change nothing


def is_exact_change(slot: str, old: object, new: object) -> bool:
    return new == NEUTRAL[slot] and old in ("none", False, "axial")


def with_mlp_grids(state: State, own: State, trained: Sequence[int]) -> State:
    """An MLP bias holds a training grid only under the `coords` that is not its mode's. A Swin's is its window."""
    state = dict(state)
    for attn in {key.partition(".rel_bias.mlp.")[0] for key in own if ".rel_bias.mlp." in key}:
        key = f"{attn}.rel_bias.train_grid"
        grid = state.pop(key, state.get(f"{attn}.window", size_buffer(trained)))
        state |= {key: grid} if key in own else {}
    return state


def keys_of(slot: str, state: State) -> list[str]:
    return [key for key in state if SLOTS[slot] in key]


def with_encoding(state: State, fresh: State, slot: str, exact: bool) -> State:
    """`state` with the encoding of `fresh` in this slot. If `exact`, it starts at zero or at axial frequencies."""
    changed = {key: tensor for key, tensor in state.items() if SLOTS[slot] not in key}
    for key in keys_of(slot, fresh):
        if key.endswith("_grid"):  # it stays with the weights
            changed[key] = state.get(key, fresh[key])
        elif not exact:
            changed[key] = fresh[key]
        else:
            changed[key] = state[key].expand_as(fresh[key]) if key in state else torch.zeros_like(fresh[key])
    return changed
