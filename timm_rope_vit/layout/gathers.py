"""From the token in each slot of some windows or tiles, the `Gather` that moves tokens there and back."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..system.modes import as_index, is_dynamic
from .layout import Gather, Layout


def gather_of_tokens(
    token_of_slot: Tensor, images: int, tokens: int, empty_slots: Tensor | None, unplaced_tokens: Tensor | None
) -> Gather:
    """`token_of_slot` holds no token twice, and holds -1 in the empty slots."""
    slots = torch.arange(token_of_slot.numel(), device=token_of_slot.device)
    token_of_slot = as_index(token_of_slot)
    if empty_slots is None:
        return Gather(token_of_slot, slots.scatter(0, token_of_slot.flatten(), slots), None, None, images)
    # All empty slots write to a spare first entry, which is then dropped.
    slot_of_token = as_index(slots.new_zeros([1 + tokens])).scatter(0, token_of_slot.flatten() + 1, slots)[1:]
    token_of_slot = as_index(token_of_slot.clamp(min=0))
    return Gather(token_of_slot, slot_of_token, empty_slots.reshape(-1, 1), unplaced_tokens, images)


def patches_at(places: Tensor, layout: Layout, x: Tensor) -> Tensor:
    """Which valid patch of each image lies at (images or 1, ...) places of the grid. -1 stands for none, in both."""
    if layout.is_dense():
        return places
    # Patches and places count from one here, so that zero stands for none.
    numbers = torch.arange(x.shape[1], device=x.device) + (1 - layout.num_prefix)
    numbers = layout.zero_padding(numbers[None, :, None].expand(x.shape[0], -1, -1))
    on_grid = layout.onto_grid(numbers[:, layout.num_prefix :])[:, :, 0]
    index = (places + 1).flatten(1).expand(x.shape[0], -1)
    return F.pad(on_grid, (1, 0)).gather(1, index).unflatten(1, places.shape[1:]) - 1


def gather_of_patches(patch_of_slot: Tensor, layout: Layout, x: Tensor) -> Gather:
    """From `patches_at`, for places that hold each patch once."""
    images, patches = x.shape[0], x.shape[1] - layout.num_prefix
    if layout.is_dense():
        may_have_empty_slots = is_dynamic(layout.grid) or patch_of_slot.numel() != patches
        empty_slots = patch_of_slot < 0 if may_have_empty_slots else None
        return gather_of_tokens(patch_of_slot[0], images, patches, empty_slots, None)
    first_patch = torch.arange(images, device=x.device)[:, None, None] * patches
    token_of_slot = torch.where(patch_of_slot < 0, patch_of_slot, patch_of_slot + first_patch).flatten(0, 1)
    valid = layout.valid_patches()
    padding = None if valid is None else ~valid.reshape(-1, 1)
    return gather_of_tokens(token_of_slot, 1, images * patches, token_of_slot < 0, padding)


def at_least_two(count: int, sides: list[int]) -> int:
    """`torch.compile` and `torch.export` specialise a graph on a length of one. A spare, empty window avoids that."""
    return _symbolic_max(count, 2) if is_dynamic(sides) and not torch.jit.is_tracing() else count


@torch.jit.unused
def _symbolic_max(a: int, b: int) -> int:
    return torch.sym_max(a, b)  # type: ignore[return-value]
