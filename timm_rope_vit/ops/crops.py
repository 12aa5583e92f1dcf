"""Cut each image out of a padded batch, for `blockwise`, which then spends nothing on the padding."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def image_crops(inputs: list[Tensor], grid: list[int], extents: Tensor) -> Iterator[tuple[list[int], list[Any]]]:
    """For each image its own grid, and an index into each of q, k, v and a `Position`'s table or lines."""
    q, _, _, *terms = inputs
    num_prefix = q.shape[1] - math.prod(grid)
    for i, own in enumerate(extents.tolist()):
        image, tokens = slice(i, i + 1), _box(grid, [slice(side) for side in own], num_prefix, q.device)
        indices: list[Any] = [(image, tokens)] * 3
        if terms and terms[0].ndim == 3:
            around_zero = [slice(side - mine, side + mine - 1) for side, mine in zip(grid, own, strict=True)]
            indices.append((image, slice(None), _box([2 * side - 1 for side in grid], around_zero, 3, q.device)))
        elif terms:
            lines = torch.cat((torch.arange(own[0]), grid[0] + torch.arange(own[1]))).to(q.device)
            indices.append((image, slice(None), tokens[:, None], lines))
        yield own, indices


def _box(sides: list[int], spans: list[slice], leading: int, device: torch.device) -> Tensor:
    """The indices of some leading entries, and of a box in the row-major grid that follows them."""
    first, rest = torch.arange(leading + math.prod(sides), device=device).tensor_split([leading])
    return torch.cat((first, rest.view(sides)[tuple(spans)].flatten()))
