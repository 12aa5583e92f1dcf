"""Serve another grid from a learned absolute embedding, a bias table or a feature map.

Each resampling is one small matrix product per axis. Unlike `F.interpolate` with antialiasing, these export to
ONNX at dynamic sizes, have a deterministic backward pass, and can differ for each image of a batch: with
`grid_sizes`, each image's result fills its own part of `grid`. At the stored grid the matrices are the identity.
With `keeps_scale`, the rule `coords="index"`, a place or an offset keeps its meaning, and nothing is squeezed.
"""

import torch
from torch import Tensor

from ..layout.grid import image_side
from ..system.modes import as_index, is_dynamic, leaf, without_autocast


@leaf
def resample_embedding(
    embedding: Tensor,
    stored: list[int],
    grid: list[int],
    antialias: bool = True,
    grid_sizes: Tensor | None = None,
    keeps_scale: bool = False,
) -> Tensor:
    """Resize a (1, places, channels) embedding as bicubic `F.interpolate` does, to (batch or 1, places, channels)."""
    if grid_sizes is None and not is_dynamic(grid) and list(grid) == list(stored):
        return embedding
    weights: list[Tensor] = []
    for axis, side in enumerate(grid):
        length = image_side(grid, grid_sizes, axis, embedding.device)
        covered = length.clamp(min=stored[axis]) if keeps_scale else length  # a shorter side takes the start of it
        weights.append(_bicubic_weights(stored[axis], side, covered, antialias))
    return _resample(embedding.transpose(1, 2).unflatten(2, stored), weights).flatten(2).transpose(1, 2)


@leaf
def resample_table(
    table: Tensor, grid: list[int], grid_sizes: Tensor | None = None, keeps_scale: bool = False
) -> Tensor:
    """Fit a (heads, 2 H - 1, 2 W - 1) table to the offsets of `grid`. With `grid_sizes`, the batch comes first.

    Stretched, an offset keeps its meaning as a fraction of the side: offset d on a side of n reads the stored
    table at d * stored / n, linearly interpolated and clamped to the table's edge.
    """
    stored = [(offsets + 1) // 2 for offsets in table.shape[1:]]
    if grid_sizes is None and not is_dynamic(grid) and list(grid) == list(stored):
        return table
    if keeps_scale:
        return _cropped_or_continued(table, grid, 1, grid_sizes)
    weights = [
        _offset_weights(stored[axis], side, image_side(grid, grid_sizes, axis, table.device))
        for axis, side in enumerate(grid)
    ]
    tables = _resample(table[None], weights)
    return tables[0] if grid_sizes is None else tables


@leaf
def resample_offsets(
    vectors: Tensor, grid: list[int], axis: int, grid_sizes: Tensor | None = None, keeps_scale: bool = False
) -> Tensor:
    """Stretch (2 stored - 1, channels) to the offsets along an axis as SAM does, by linear `F.interpolate`.

    With `grid_sizes`, the batch comes first.
    """
    old, side = vectors.shape[0], grid[axis]
    if grid_sizes is None and not is_dynamic([side]) and old == 2 * side - 1:
        return vectors
    if keeps_scale:
        return _cropped_or_continued(vectors, [side], 0, grid_sizes)
    length = image_side(grid, grid_sizes, axis, vectors.device)
    centres = (_column(1 - side, side, vectors.device) + length - 0.5) * old / (2 * length - 1)
    weights = _linear_weights(centres, old, image_side([old], None, 0, vectors.device), 1.0)
    stretched = _resample(vectors.t()[None], [weights]).transpose(1, 2)
    return stretched[0] if grid_sizes is None else stretched


def _cropped_or_continued(values: Tensor, grid: list[int], first_dim: int, grid_sizes: Tensor | None) -> Tensor:
    """Each offset of `grid` reads its own entry, or the one at the edge."""
    for axis, side in enumerate(grid):
        centre = values.shape[first_dim + axis] // 2
        entries = torch.arange(centre + 1 - side, centre + side, device=values.device)
        values = values.index_select(first_dim + axis, as_index(entries.clamp(0, 2 * centre)))
    return values if grid_sizes is None else values.expand([grid_sizes.shape[0]] + list(values.shape))


def resample_map(x: Tensor, size: list[int], steps: list[float], grid_sizes: Tensor | None = None) -> Tensor:
    """Resize (batch, channels, *sides) linearly, with antialiasing, to cells that are `steps` old ones long.

    The top left corners stay together, so a map that overhangs its image by some padding is not squeezed.
    Nothing is read outside `grid_sizes`.
    """
    sides = list(x.shape[2:])
    weights: list[Tensor] = []
    for axis, step in enumerate(steps):
        centres = (_column(0, size[axis], x.device) + 0.5) * step
        weights.append(
            _linear_weights(centres, sides[axis], image_side(sides, grid_sizes, axis, x.device), max(step, 1.0))
        )
    return _resample(x, weights)


def _resample(x: Tensor, weights: list[Tensor]) -> Tensor:
    """(batch or 1, channels, *old) -> (batch or 1, channels, *new), by (batch or 1, new, old) for each axis."""
    if torch.jit.is_scripting():
        return _multiply_axes(x, weights)
    with without_autocast(x):
        return _multiply_axes(x, weights)


def _multiply_axes(x: Tensor, weights: list[Tensor]) -> Tensor:
    y = x if x.dtype == torch.float64 else x.float()
    for matrix in weights:  # each turn takes the first axis and leaves it last
        y = y.permute([0, 1] + list(range(3, y.ndim)) + [2])
        product = y.flatten(1, -2) @ matrix.to(y.dtype).transpose(1, 2)
        y = product.reshape([product.shape[0]] + list(y.shape[1:-1]) + [matrix.shape[1]])
    return y.to(x.dtype)


def _column(start: int, end: int, device: torch.device) -> Tensor:
    return torch.arange(start, end, device=device).float()[:, None]


def _linear_weights(centres: Tensor, old: int, limit: Tensor, width: float) -> Tensor:
    """The weights of a triangle around each centre, on the cells below `limit`. Cell i spans i to i + 1."""
    known = torch.arange(old, device=centres.device).float() + 0.5
    centres = torch.minimum(centres.clamp(min=0.0), limit - 0.5 + width / 2)
    weights = (1 - (centres - known).abs() / width).clamp(min=0.0) * (known < limit)
    return weights / weights.sum(dim=2, keepdim=True)


def _bicubic_weights(old: int, new: int, length: Tensor, antialias: bool) -> Tensor:
    """The weights of Keys' cubic. PyTorch's two variants differ in its slope, its width and the edges."""
    centres = ((_column(0, new, length.device) + 0.5) * old / length).clamp(max=float(old))  # padding lies beyond
    known = torch.arange(old, device=length.device).float()
    if antialias:  # widened by the step when shrinking, and cut off at the edges
        weights = _cubic((known + 0.5 - centres) / (old / length.float()).clamp(min=1.0), -0.5)
        return weights / weights.sum(dim=2, keepdim=True)
    taps = torch.arange(-2, old + 2, device=length.device).float()  # those beyond an edge read the edge
    return (_cubic(taps + 0.5 - centres, -0.75)[..., None] * (taps.clamp(0, old - 1)[:, None] == known)).sum(dim=2)


def _cubic(distance: Tensor, a: float) -> Tensor:
    t = distance.abs().clamp(max=2.0)
    return torch.where(t < 1, ((a + 2) * t - (a + 3)) * t * t + 1, a * (((t - 5) * t + 8) * t - 4))


def _offset_weights(old: int, new: int, length: Tensor) -> Tensor:
    """The weights of linear interpolation from 2 old - 1 offsets to 2 new - 1."""
    known = torch.arange(1 - old, old, device=length.device).float()
    wanted = torch.minimum(torch.maximum(_column(1 - new, new, length.device) * old / length, known[0]), known[-1])
    return (1 - (wanted - known).abs()).clamp(min=0.0)
