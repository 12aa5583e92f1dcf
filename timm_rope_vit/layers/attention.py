"""Multi-head self-attention, with a slot for a rotation and one for a bias."""

from collections.abc import Callable

import torch
from timm.layers import LayerNorm, register_notrace_module, use_fused_attn
from torch import Tensor, nn

from ..layout.layout import Layout, free_layout, grid_layout
from ..layout.tiles import tiles_as_mask
from ..ops.attention import attention_logits, weighted_sum
from ..ops.backend import is_math_selected
from ..ops.bias import Position, position_terms
from ..ops.dispatch import attend
from ..ops.gather import into_windows, out_of_windows
from ..system.modes import leaf
from .checks import Device, FactoryKwargs
from .cosine import Cosine, FixedKeyBias
from .encoding import angles_of_tokens, angles_on_grid, scripted_grid, table_on_grid


class Attention(nn.Module):
    """Self-attention over prefix tokens followed by a row-major grid, or by tokens at free coordinates.

    Position enters through `rope`, `rel_bias`, both or neither. Where the tokens are is an argument
    of each call, so one instance serves every size.

    Args:
        dim: Channels of a token.
        num_heads: Attention heads; they must divide `dim`.
        qkv_bias: Give q, k and v a bias.
        qk_norm: Normalise q and k per head, before they are rotated.
        cosine: Make each logit the cosine of q and k, times a learned factor per head.
        learns_key_bias: False gives k's part of the bias no gradient.
        scale_norm: Normalise the attention's output, before `proj`.
        proj_bias: Give `proj` a bias.
        attn_drop: Dropout on the attention weights.
        proj_drop: Dropout on the output.
        scale: Factor on the logits; by default 1 / sqrt(head width), or 1 with `cosine`.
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
        cosine: bool = False,
        learns_key_bias: bool = True,
        scale_norm: bool = False,
        proj_bias: bool = True,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
        scale: float | None = None,
        num_prefix_tokens: int = 0,
        rope: nn.Module | None = None,
        rel_bias: nn.Module | None = None,
        norm_layer: Callable[..., nn.Module] = LayerNorm,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        dd: FactoryKwargs = {"device": device, "dtype": dtype}
        self.num_heads = num_heads
        self.head_dim = head_width(dim, num_heads)
        for encoding in (rope, rel_bias):
            for name, own in (("num_heads", num_heads), ("head_dim", self.head_dim)):
                if getattr(encoding, name, own) != own:
                    raise ValueError(f"This attention has {name}={own}; build its {encoding} with the same.")
            if encoding is not None:
                register_notrace_module(type(encoding))  # a user's encoding need not be traceable by FX
        default_scale = 1.0 if cosine else self.head_dim**-0.5
        self.scale = default_scale if scale is None else float(scale)
        self.num_prefix_tokens = num_prefix_tokens
        self.fused_attn = use_fused_attn()  # as in timm, false sends the weights through `attn_drop`
        linear = FixedKeyBias if qkv_bias and not learns_key_bias else nn.Linear
        self.qkv = linear(dim, 3 * dim, bias=qkv_bias, **dd)
        self.q_norm = norm_layer(self.head_dim, **dd) if qk_norm else None
        self.k_norm = norm_layer(self.head_dim, **dd) if qk_norm else None
        self.cosine = Cosine(num_heads, **dd) if cosine else None
        self.rope = rope
        self.rel_bias = rel_bias
        self.attn_drop = nn.Dropout(attn_drop)
        self.norm = norm_layer(dim, **dd) if scale_norm else nn.Identity()
        self.proj = nn.Linear(dim, dim, bias=proj_bias, **dd)
        self.proj_drop = nn.Dropout(proj_drop)

    def forward(
        self,
        x: Tensor,
        grid: list[int] | None = None,
        attn_mask: Tensor | None = None,
        keep_indices: Tensor | None = None,
        layout: Layout | None = None,
        coords: Tensor | None = None,
    ) -> Tensor:
        """Attend over `x`, (batch, prefix tokens + patches, dim).

        Args:
            grid: The sides of the patches' grid, such as (height, width).
            attn_mask: Broadcasts to (batch, heads, queries, keys). Boolean (true attends) or added
                to the logits. A query with no key left attends to nothing.
            keep_indices: (batch, patches) row-major positions, if `x` holds only some of the grid.
            layout: In place of the other arguments, what a backbone built for all of its blocks.
            coords: In place of `grid`, each patch's place, (batch or 1, patches, axes), in a grid's order of axes.
        """
        if layout is None:
            layout = _layout_of_arguments(x, grid, coords, self.num_prefix_tokens, attn_mask, keep_indices)
        if layout.windows is None:
            return self._attend(x, layout)
        return out_of_windows(self._attend(into_windows(x, layout), layout), layout, x)

    def has_table(self) -> bool:
        """Whether a value per offset is added to the logits."""
        return self.rel_bias is not None and not getattr(self.rel_bias, "reads_queries", False)

    def _attend(self, x: Tensor, layout: Layout) -> Tensor:
        """(sequences, tokens, dim), where a sequence is an image or a window."""
        shows_weights = not self.fused_attn or is_math_selected()
        if shows_weights and layout.tiles is not None:
            layout = tiles_as_mask(layout, x)
        x = _checked_tokens(x, layout, self.num_heads * self.head_dim)
        qkv = self.qkv(x).unflatten(2, (3, self.num_heads, self.head_dim))
        if self.q_norm is not None or self.cosine is not None:
            qkv = self._normalise(qkv)
        position = self._position(qkv, layout)

        if not torch.jit.is_scripting() and shows_weights:  # a script would hold the formula twice
            weights = attention_logits(qkv, position, layout, self.scale).softmax(dim=-1)
            y = weighted_sum(self.attn_drop(weights), qkv[:, :, 2])
        else:
            y = attend(qkv, position, layout, self.scale, float(self.attn_drop.p) if self.training else 0.0)
        y = self.norm(_join_heads(y, layout))
        return self.proj_drop(self.proj(y))

    def _normalise(self, qkv: Tensor) -> Tensor:
        q, k, v = qkv.unbind(2)  # each (sequences, tokens, heads, head_dim)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q).to(v.dtype), self.k_norm(k).to(v.dtype)
        if self.cosine is not None:
            q, k = self.cosine(q, k)
        return torch.stack((q, k, v), dim=2)

    def _position(self, qkv: Tensor, layout: Layout) -> Position:
        """Ask both slots. Our encodings read the layout, and a user's knows only whole grids."""
        angles: Tensor | None = None
        if self.rope is not None:
            if hasattr(self.rope, "reads_layout"):
                angles = self.rope(layout.grid, layout)
            else:
                angles = self._users_angles(layout)
        if self.rel_bias is None:
            return position_terms(qkv, layout, angles, None, None, False)
        if hasattr(self.rel_bias, "reads_layout"):
            bias = self.rel_bias(layout.grid, layout)
        else:
            bias = self._users_bias(layout)
        prefix = getattr(self.rel_bias, "prefix", None)
        reads_queries = getattr(self.rel_bias, "reads_queries", False)
        return position_terms(qkv, layout, angles, bias, prefix, reads_queries)

    def _users_angles(self, layout: Layout) -> Tensor:
        assert self.rope is not None
        if torch.jit.is_scripting():  # it cannot pass a module to a function
            return angles_of_tokens(self.rope(scripted_grid(layout))[None], layout)
        return angles_of_tokens(angles_on_grid(self.rope, layout), layout)

    def _users_bias(self, layout: Layout) -> Tensor:
        assert self.rel_bias is not None
        if torch.jit.is_scripting():
            return self.rel_bias(scripted_grid(layout))
        return table_on_grid(self.rel_bias, layout)


def head_width(dim: int, num_heads: int) -> int:
    if num_heads < 1 or dim % num_heads:
        raise ValueError(f"{dim} channels do not split into {num_heads} heads. Change the width or num_heads.")
    return dim // num_heads


@leaf
def _layout_of_arguments(
    x: Tensor, grid: list[int] | None, coords: Tensor | None, num_prefix: int, mask: Tensor | None, keep: Tensor | None
) -> Layout:
    if isinstance(grid, int):
        raise ValueError(f"grid needs a side for each axis, such as ({grid},) or ({grid}, {grid}), not {grid}.")
    if grid is not None and coords is None:
        return grid_layout(x, grid, num_prefix, mask, keep)
    if coords is None:
        raise ValueError("Attention needs to know where its tokens are: pass grid=(height, width), or coords.")
    if grid is not None or keep is not None:
        raise ValueError("coords take the place of grid and keep_indices; pass one or the other.")
    return free_layout(x, coords, num_prefix, mask)


@leaf
def _checked_tokens(x: Tensor, layout: Layout, dim: int) -> Tensor:
    if torch.jit.is_tracing():
        return x
    if x.ndim != 3 or x.shape[2] != dim:
        raise ValueError(f"Attention takes (batch, tokens, {dim}), not {list(x.shape)}.")
    if x.shape[1] != layout.coords.shape[1]:
        whole = "a " + " x ".join([str(side) for side in layout.grid]) + " grid"
        patches = whole if layout.is_whole_grid else f"{layout.num_patches()} patches with a place"
        raise ValueError(
            f"{x.shape[1]} tokens are not {layout.num_prefix} prefix tokens and {patches}. "
            "Check grid or coords, num_prefix_tokens and keep_indices."
        )
    return x


@leaf
def _join_heads(y: Tensor, layout: Layout) -> Tensor:
    """A query that the user's mask leaves no key attends to nothing."""
    fully_masked = layout.fully_masked
    if fully_masked is not None:
        y = y.masked_fill(fully_masked.transpose(1, 2), 0.0)
    return y.flatten(2)
