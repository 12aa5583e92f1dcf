"""Multi-head self-attention over a grid of tokens, with a slot for a rotation and one for a bias."""

from collections.abc import Callable
from typing import Any

import torch
from timm.layers import LayerNorm, register_notrace_module
from torch import Tensor, nn

from ..ops.attention import attend, attention_weights
from ..ops.bias import attend_in_blocks, dense_bias, prefers_blocks
from ..ops.eager import is_plain
from ..ops.rotation import can_rotate_in_place, rotate_qk, rotate_qk_


class AttentionBase(nn.Module):
    """The parameters and steps that global and windowed attention share.

    Args:
        dim: Channels of a token.
        num_heads: Attention heads; they must divide `dim`.
        qkv_bias: Give q, k and v a bias.
        qk_norm: Normalise q and k per head, before they are rotated.
        scale_norm: Normalise the attention's output, before `proj`.
        proj_bias: Give `proj` a bias.
        attn_drop: Dropout on the attention weights.
        proj_drop: Dropout on the output.
        scale: Factor on the logits; 1 / sqrt(head width) by default.
        num_prefix_tokens: Tokens before the grid (class, register, time), which are not rotated.
        rope: Maps a grid to angles, (height * width, heads or 1, head width / 2).
        rel_bias: Maps a grid to one value per offset, (heads or 1, 2 height - 1, 2 width - 1).
        norm_layer: Builds the norms of `qk_norm` and `scale_norm`.
    """

    def __init__(
        self,
        dim: int,
        num_heads: int = 8,
        *,
        qkv_bias: bool = True,
        qk_norm: bool = False,
        scale_norm: bool = False,
        proj_bias: bool = True,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
        scale: float | None = None,
        num_prefix_tokens: int = 0,
        rope: nn.Module | None = None,
        rel_bias: nn.Module | None = None,
        norm_layer: Callable[..., nn.Module] = LayerNorm,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        dd: dict[str, Any] = {"device": device, "dtype": dtype}
        self.num_heads = num_heads
        self.head_dim = head_width(dim, num_heads)
        for encoding in (rope, rel_bias):
            for name in ("num_heads", "head_dim"):
                own = getattr(self, name)
                if getattr(encoding, name, own) != own:
                    raise ValueError(f"This attention has {name}={own}; build its {encoding} with the same.")
        self.scale = float(self.head_dim**-0.5 if scale is None else scale)
        self.num_prefix_tokens = num_prefix_tokens
        self.qkv = nn.Linear(dim, 3 * dim, bias=qkv_bias, **dd)
        self.q_norm = norm_layer(self.head_dim, **dd) if qk_norm else None
        self.k_norm = norm_layer(self.head_dim, **dd) if qk_norm else None
        self.rope = rope
        self.rel_bias = rel_bias
        self.attn_drop = nn.Dropout(attn_drop)  # the kernels apply it; this holds the rate where timm does
        self.norm = norm_layer(dim, **dd) if scale_norm else nn.Identity()
        self.proj = nn.Linear(dim, dim, bias=proj_bias, **dd)
        self.proj_drop = nn.Dropout(proj_drop)

    def _project(self, x: Tensor, grid: tuple[int, int], keep: Tensor | None) -> list[Tensor]:
        """Rotated q and k, and v, each (batch, tokens, heads, head_dim)."""
        qkv = self.qkv(x).reshape(x.shape[0], x.shape[1], 3, self.num_heads, self.head_dim)
        if self.q_norm is not None and self.k_norm is not None:
            q, k, v = qkv.unbind(2)
            qkv = torch.stack((self.q_norm(q).to(v.dtype), self.k_norm(k).to(v.dtype), v), dim=2)
        if self.rope is None:
            return list(qkv.unbind(2))
        angles = self.rope(grid)
        angles = angles[None] if keep is None else angles[keep]
        if not torch.jit.is_scripting():
            if can_rotate_in_place(qkv):
                return rotate_qk_(qkv if is_plain(self.qkv) else qkv.clone(), angles, self.num_prefix_tokens)
        return rotate_qk(qkv, angles, self.num_prefix_tokens)

    def _offsets(self, grid: tuple[int, int]) -> tuple[Tensor, Tensor] | None:
        """The bias of every offset, and the three values for prefix tokens."""
        if self.rel_bias is None:
            return None
        else:
            table = self.rel_bias(grid)
            prefix: Tensor | None = None
            if hasattr(self.rel_bias, "prefix"):
                prefix = self.rel_bias.prefix  # type: ignore[assignment]
            return table, table.new_zeros(table.shape[0], 3) if prefix is None else prefix.to(table.dtype)

    def _bias(self, grid: tuple[int, int], keep: Tensor | None) -> Tensor | None:
        offsets = self._offsets(grid)
        if offsets is None:
            return None
        return dense_bias(offsets[0], offsets[1], grid, self.num_prefix_tokens, keep)

    def _dropout_rate(self) -> float:
        return float(self.attn_drop.p) if self.training else 0.0

    def _output(self, x: Tensor) -> Tensor:
        return self.proj_drop(self.proj(self.norm(x)))


@register_notrace_module
class Attention(AttentionBase):
    """Self-attention over prefix tokens followed by a row-major grid.

    Position enters through `rope`, `rel_bias`, both or neither. The grid is an argument of each
    call, so one instance serves every size. `AttentionBase` lists the arguments.
    """

    def forward(
        self, x: Tensor, grid: tuple[int, int], attn_mask: Tensor | None = None, keep_indices: Tensor | None = None
    ) -> Tensor:
        """Attend.

        Args:
            x: (batch, prefix tokens + patches, dim).
            grid: (height, width) of the patches.
            attn_mask: Broadcasts to (batch, heads, queries, keys). Boolean (true attends) or added
                to the logits. A query with no key left attends to nothing.
            keep_indices: (batch, patches) row-major positions, if `x` holds only some of the grid.
        """
        self._check_tokens(x, grid, keep_indices)
        q, k, v = [t.transpose(1, 2) for t in self._project(x, grid, keep_indices)]
        if not torch.jit.is_scripting():
            if self.rel_bias is not None and attn_mask is None and keep_indices is None and prefers_blocks(q, grid):
                offsets = self._offsets(grid)
                assert offsets is not None
                y = attend_in_blocks(q, k, v, *offsets, grid, self.scale, self._dropout_rate())
                return self._output(y.transpose(1, 2).flatten(2))

        bias = self._bias(grid, keep_indices)
        if attn_mask is None:
            y = attend(q, k, v, bias, self.scale, self._dropout_rate())
        else:
            # Kernels disagree on a fully masked row, so none reaches them.
            mask = _additive(attn_mask, q.dtype)
            blind = (mask == float("-inf")).all(dim=-1, keepdim=True)
            mask = mask.masked_fill(blind, 0.0)
            y = attend(q, k, v, mask if bias is None else bias + mask, self.scale, self._dropout_rate())
            y = y.masked_fill(blind, 0.0)
        return self._output(y.transpose(1, 2).flatten(2))

    def _weights(self, x: Tensor, grid: tuple[int, int]) -> Tensor:
        """The attention weights, (batch, heads, tokens, tokens)."""
        q, k, _ = (t.transpose(1, 2) for t in self._project(x, grid, None))
        return attention_weights(q, k, self._bias(grid, None), self.scale)

    def _check_tokens(self, x: Tensor, grid: tuple[int, int], keep: Tensor | None) -> None:
        if torch.jit.is_tracing():
            return
        dim = self.num_heads * self.head_dim
        if x.ndim != 3 or x.shape[2] != dim:
            raise ValueError(f"Attention takes (batch, tokens, {dim}), not {list(x.shape)}.")
        patches = x.shape[1] - self.num_prefix_tokens
        if keep is None:
            if patches != grid[0] * grid[1] or grid[0] < 1:
                raise ValueError(
                    f"{x.shape[1]} tokens are not {self.num_prefix_tokens} prefix tokens and a "
                    f"{grid[0]} x {grid[1]} grid. Check grid and num_prefix_tokens, or pass keep_indices."
                )
        elif keep.ndim != 2 or keep.shape[0] != x.shape[0] or keep.shape[1] != patches:
            raise ValueError(f"keep_indices must be ({x.shape[0]}, {patches}), one per patch, not {list(keep.shape)}.")


def head_width(dim: int, num_heads: int) -> int:
    if num_heads < 1 or dim % num_heads:
        raise ValueError(f"{dim} channels do not split into {num_heads} heads. Change the width or num_heads.")
    return dim // num_heads


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A 4-D mask to add to the logits."""
    if mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, float("-inf"))
    elif not mask.is_floating_point():
        raise ValueError("attn_mask must be boolean (true attends) or floating point (added to the logits).")
    return mask.to(dtype).reshape([1] * (4 - mask.ndim) + list(mask.shape))
