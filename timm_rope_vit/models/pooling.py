"""Pooling that keeps a batch's padding out."""

import torch
from torch import Tensor

from ..system.modes import leaf


@leaf
def fill_with_mean(x: Tensor, patch_valid: Tensor | None, num_prefix: int, pools_prefix: bool) -> Tensor:
    """Give padding, in (batch, ..., dim), the mean of the valid tokens. That changes neither a mean nor a maximum."""
    if patch_valid is None:
        return x
    tokens = x.flatten(1, -2)
    valid = valid_tokens(tokens, patch_valid, num_prefix)[:, :, None]
    first = 0 if pools_prefix else num_prefix
    wide = torch.promote_types(x.dtype, torch.float32)
    total = torch.where(valid, tokens, 0)[:, first:].sum(dim=1, keepdim=True, dtype=wide)
    mean = total / valid[:, first:].sum(dim=1, keepdim=True).clamp(min=1)
    return torch.where(valid, tokens, mean.to(x.dtype)).reshape(x.shape)


@leaf
def log_mean_exp(scores: Tensor, patch_valid: Tensor | None) -> Tensor:
    """(batch, patches, classes) -> (batch, classes): a soft maximum, which does not grow with the number of patches."""
    valid = torch.ones_like(scores[:, :, 0]) > 0 if patch_valid is None else valid_tokens(scores, patch_valid, 0)
    total = scores.masked_fill(~valid[:, :, None], float("-inf")).logsumexp(dim=1)
    return total - valid.sum(dim=1, keepdim=True).to(total.dtype).log()


@leaf
def pooling_mask(x: Tensor, patch_valid: Tensor | None, num_prefix: int) -> Tensor | None:
    """The keys of (batch, tokens, dim) that attention pooling may see."""
    if patch_valid is None:
        return None
    valid = valid_tokens(x, patch_valid, num_prefix)[:, None, None]
    return torch.where(valid, x.new_zeros([1]), float("-inf"))


def valid_tokens(x: Tensor, patch_valid: Tensor, num_prefix: int) -> Tensor:
    valid = patch_valid.flatten(1).to(x.device, torch.bool)
    if not torch.jit.is_tracing() and list(valid.shape) != [x.shape[0], x.shape[1] - num_prefix]:
        raise ValueError(
            f"patch_valid must have a value for each of {x.shape[1] - num_prefix} patches in {x.shape[0]} images, "
            f"but it has the shape {list(patch_valid.shape)}."
        )
    return torch.cat((valid.new_ones([x.shape[0], num_prefix]), valid), dim=1)
