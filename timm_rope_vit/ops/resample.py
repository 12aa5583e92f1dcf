"""Serve another grid from a learned absolute embedding, a bias table or a feature map.

Each resampling is a pair of small matrix products. Unlike `F.interpolate` with antialiasing, these
export to ONNX at dynamic sizes and have a deterministic backward pass. At the stored grid the
matrices are the identity.
"""

import torch
from torch import Tensor

from .modes import is_dynamic, without_autocast


def resample_embedding(embedding: Tensor, stored: list[int], grid: list[int], antialias: bool = True) -> Tensor:
    """Resize a (1, tokens, channels) embedding as bicubic `F.interpolate` does."""
    if not is_dynamic(grid) and list(grid) == list(stored):
        return embedding
    planes = embedding[0].t().reshape(-1, stored[0], stored[1])
    rows = _bicubic_weights(stored[0], grid[0], antialias, embedding.device)
    columns = _bicubic_weights(stored[1], grid[1], antialias, embedding.device)
    return _resample(planes, rows, columns).flatten(1).t().unsqueeze(0)


def resample_table(table: Tensor, grid: list[int]) -> Tensor:
    """Stretch a (heads, 2 H - 1, 2 W - 1) table so that it covers the offsets of `grid`.

    An offset keeps its meaning as a fraction of the side: offset d on a side of n reads the stored
    table at d * stored / n, linearly interpolated and clamped to the table's edge.
    """
    stored = [(offsets + 1) // 2 for offsets in table.shape[1:]]
    if not is_dynamic(grid) and list(grid) == list(stored):
        return table
    rows = _offset_weights(stored[0], grid[0], table.device)
    columns = _offset_weights(stored[1], grid[1], table.device)
    return _resample(table, rows, columns)


def resample_offsets(vectors: Tensor, side: int) -> Tensor:
    """Stretch (2 stored - 1, channels) to the offsets of `side` as SAM does, by linear `F.interpolate`."""
    old, new = vectors.shape[0], 2 * side - 1
    if not is_dynamic([side]) and old == new:
        return vectors
    centres = (torch.arange(new, device=vectors.device).float() + 0.5) * old / new
    return _resample(vectors, _linear_weights(centres, old, 1.0), torch.eye(vectors.shape[1], device=vectors.device))


def resample_map(x: Tensor, size: list[int], steps: list[float]) -> Tensor:
    """Resize (..., height, width) bilinearly, with antialiasing, to cells that are `steps` old ones tall and wide.

    The top left corners stay together, so a map that overhangs its image by some padding is not squeezed.
    """
    weights: list[Tensor] = []
    for axis, step in enumerate(steps):
        centres = (torch.arange(size[axis], device=x.device).float() + 0.5) * step
        weights.append(_linear_weights(centres, x.shape[axis - 2], max(step, 1.0)))
    return _resample(x, weights[0], weights[1])


def _resample(planes: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    wide = planes if planes.dtype == torch.float64 else planes.float()
    rows, columns = rows.to(wide.dtype), columns.to(wide.dtype).t()
    if torch.jit.is_scripting():
        return (rows @ wide @ columns).to(planes.dtype)
    with without_autocast(planes):
        return (rows @ wide @ columns).to(planes.dtype)


def _linear_weights(centres: Tensor, old: int, width: float) -> Tensor:
    """(new, old) weights of a triangle around each centre, where old cell i spans i to i + 1."""
    known = torch.arange(old, device=centres.device).float() + 0.5
    weights = (1 - (torch.minimum(centres, known[-1] + width / 2)[:, None] - known).abs() / width).clamp(min=0.0)
    return weights / weights.sum(dim=1, keepdim=True)


def _bicubic_weights(old: int, new: int, antialias: bool, device: torch.device) -> Tensor:
    """(new, old) weights of Keys' cubic. PyTorch's two variants differ in its slope, its width and the edges."""
    centres = (torch.arange(new, device=device).float()[:, None] + 0.5) * old / new
    known = torch.arange(old, device=device).float()
    if antialias:  # widened by the step when shrinking, and cut off at the edges
        weights = _cubic((known + 0.5 - centres) / (2 * centres[0]).clamp(min=1.0), -0.5)
        return weights / weights.sum(dim=1, keepdim=True)
    taps = torch.arange(-2, old + 2, device=device).float()  # those beyond an edge read the edge
    return (_cubic(taps + 0.5 - centres, -0.75)[:, :, None] * (taps.clamp(0, old - 1)[:, None] == known)).sum(dim=1)


def _cubic(distance: Tensor, a: float) -> Tensor:
    t = distance.abs().clamp(max=2.0)
    return torch.where(t < 1, ((a + 2) * t - (a + 3)) * t * t + 1, a * (((t - 5) * t + 8) * t - 4))


def _offset_weights(old: int, new: int, device: torch.device) -> Tensor:
    """(2 new - 1, 2 old - 1) weights of linear interpolation between offsets."""
    known = torch.arange(1 - old, old, device=device).float()
    wanted = torch.arange(1 - new, new, device=device).float() * old / new
    wanted = torch.minimum(torch.maximum(wanted, known[0]), known[-1])
    return (1 - (wanted[:, None] - known).abs()).clamp(min=0.0)
