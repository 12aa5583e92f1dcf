"""Serve another grid from a learned absolute embedding or bias table.

Each resampling is a pair of small matrix products. Unlike `F.interpolate` with antialiasing, these
export to ONNX at dynamic sizes and have a deterministic backward pass. At the stored grid the
matrices are the identity.
"""

import torch
from torch import Tensor

from .eager import is_dynamic


def resample_embedding(embedding: Tensor, stored: tuple[int, int], grid: tuple[int, int]) -> Tensor:
    """Resize a (1, tokens, channels) embedding as timm does: bicubic, with antialiasing."""
    if not is_dynamic(grid[0], grid[1]) and grid[0] == stored[0] and grid[1] == stored[1]:
        return embedding
    planes = embedding[0].t().reshape(-1, stored[0], stored[1])
    rows = _bicubic_weights(stored[0], grid[0], embedding.device)
    columns = _bicubic_weights(stored[1], grid[1], embedding.device)
    return _resample(planes, rows, columns).flatten(1).t().unsqueeze(0)


def resample_table(table: Tensor, grid: tuple[int, int]) -> Tensor:
    """Stretch a (heads, 2 H - 1, 2 W - 1) table so that it covers the offsets of `grid`.

    An offset keeps its meaning as a fraction of the side: offset d on a side of n reads the stored
    table at d * stored / n, linearly interpolated and clamped to the table's edge.
    """
    stored = ((table.shape[1] + 1) // 2, (table.shape[2] + 1) // 2)
    if not is_dynamic(grid[0], grid[1]) and grid[0] == stored[0] and grid[1] == stored[1]:
        return table
    rows = _offset_weights(stored[0], grid[0], table.device)
    columns = _offset_weights(stored[1], grid[1], table.device)
    return _resample(table, rows, columns)


def _resample(planes: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    wide = planes if planes.dtype == torch.float64 else planes.float()
    return (rows.to(wide.dtype) @ wide @ columns.to(wide.dtype).t()).to(planes.dtype)


def _bicubic_weights(old: int, new: int, device: torch.device) -> Tensor:
    """(new, old) weights of Keys' cubic with a = -0.5, widened by the step when shrinking."""
    centres = (torch.arange(new, device=device).float() + 0.5) * old / new
    width = (2 * centres[0]).clamp(min=1.0)
    t = ((torch.arange(old, device=device).float() + 0.5 - centres[:, None]) / width).abs().clamp(max=2.0)
    weights = torch.where(t < 1, (1.5 * t - 2.5) * t * t + 1, ((2.5 - 0.5 * t) * t - 4) * t + 2)
    return weights / weights.sum(dim=1, keepdim=True)


def _offset_weights(old: int, new: int, device: torch.device) -> Tensor:
    """(2 new - 1, 2 old - 1) weights of linear interpolation between offsets."""
    known = torch.arange(1 - old, old, device=device).float()
    wanted = torch.arange(1 - new, new, device=device).float() * old / new
    wanted = torch.minimum(torch.maximum(wanted, known[0]), known[-1])
    return (1 - (wanted[:, None] - known).abs()).clamp(min=0.0)
