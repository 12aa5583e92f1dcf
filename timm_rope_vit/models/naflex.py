"""Read a batch of timm's NaFlex loader: each image's patches in a list, with their places."""

import math
from typing import Any

import torch
from torch import Tensor


def read_naflex(batch: dict[str, Any], patch_size: tuple[int, ...], channels: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each sample's patches as an image one patch wide, their coordinates, and which of them are valid."""
    if missing := {"patches", "patch_coord"} - batch.keys():
        raise ValueError(f"A NaFlex batch needs {' and '.join(sorted(missing))}; this dict has {list(batch)}.")
    patches, coords, valid = batch["patches"], batch["patch_coord"], batch.get("patch_valid")
    slots, patch = tuple(patches.shape[:2]), (*patch_size, channels)
    valid = coords.new_ones(slots, dtype=torch.bool) if valid is None else valid.bool()
    if patches.shape[2:] not in (patch, (math.prod(patch),)):
        raise ValueError(
            f"The model takes patches of {patch}, channels last, or flattened to {math.prod(patch)} values, but these "
            f"are {tuple(patches.shape[2:])}. Use one patch size, and so leave out --naflex-patch-sizes."
        )
    if coords.is_floating_point() or coords.shape != (*slots, len(patch_size)) or valid.shape != slots:
        raise ValueError(
            f"patch_coord must be integers of the shape {(*slots, len(patch_size))} and patch_valid must have the "
            f"shape {slots}. They have the shapes {tuple(coords.shape)} and {tuple(valid.shape)}."
        )
    if not valid.any(dim=1).all() & ((coords >= 0).all(dim=2) | ~valid).all():
        raise ValueError("Each image of a NaFlex batch needs a valid patch, and patch_coord must not be negative.")
    patches = torch.where(valid[:, :, None], patches.flatten(2), 0)
    return patches.unflatten(2, patch).flatten(1, 2).movedim(-1, 1), coords.long(), valid
