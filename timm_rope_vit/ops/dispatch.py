"""Send a call of attention to the formula, or to the fast paths, which compute the same function."""

from torch import Tensor

from ..layout.layout import Layout
from ..system.modes import current_mode, leaf
from .attention import attention
from .backend import is_math_selected, takes_fast_paths
from .bias import Position
from .fast.attention import fast_attention


@leaf
def attend(qkv: Tensor, position: Position, layout: Layout, scale: float, dropout: float) -> Tensor:
    """(sequences, tokens, 3, heads, head_dim) -> (sequences, tokens, heads, head_dim)."""
    inputs: list[Tensor | None] = [qkv, position.angles, position.table, position.row_column_terms, position.pairs]
    if takes_fast_paths(inputs):
        return fast_attention(qkv, position, layout, scale, dropout)
    # SDPA's kernels have no rules for vmap or forward-mode derivatives.
    use_sdpa = not is_math_selected() and current_mode(inputs) != "transform"
    return attention(qkv, position, layout, scale, dropout, use_sdpa)
