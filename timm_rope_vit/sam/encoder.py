"""transformers' SAM encoder with our attention, for images of any shape. It adds no weights and renames none.

SAM works on a square canvas, here as large as the input's longer side, and every encoding of position is stretched to
it. Its weights rely on the padding that fills the canvas, but far from the photo one row of padding is much like the
next. So only a margin is computed, and wherever a later row or column is read, the margin's last one stands for it.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.sam import modeling_sam as stock
from transformers.utils.generic import merge_with_config_defaults
from transformers.utils.output_capturing import capture_outputs

from ..layout.layout import Layout, grid_layout
from ..layout.windows import in_padded_windows
from ..ops.bias import Position, position_terms
from ..ops.dispatch import attend
from ..ops.gather import into_windows, out_of_windows
from ..ops.resample import resample_embedding, resample_offsets

MARGIN = 2  # rows or columns of patches that hold only padding


class Attention(stock.SamVisionAttention):
    def forward(self, x: Tensor, layout: Layout) -> tuple[Tensor, None]:  # type: ignore[override]
        tokens = into_windows(x.flatten(1, 2), layout)
        qkv = self.qkv(tokens).unflatten(2, (3, self.num_attention_heads, -1))
        y = attend(qkv, self._position(qkv, layout), layout, self.scale, self.dropout if self.training else 0.0)
        return out_of_windows(self.proj(y.flatten(2)), layout, x).view_as(x), None

    def _position(self, qkv: Tensor, layout: Layout) -> Position:
        """Each query's bias on the rows and columns of a square: a window, or the canvas."""
        side = max(layout.grid)
        square = [side, side]
        if self.use_rel_pos:
            vectors = torch.cat([resample_offsets(table, [side], 0) for table in (self.rel_pos_h, self.rel_pos_w)])
        else:
            vectors = qkv.new_zeros(2 * (2 * side - 1), qkv.shape[-1])
        position = position_terms(
            qkv, Layout(square, layout.coords, mask=layout.mask), None, vectors, None, reads_queries=True
        )
        if layout.grid == square:
            return position
        assert position.row_column_terms is not None
        on_rows, on_columns = position.row_column_terms.split(side, dim=-1)  # each (batch, heads, queries, side)
        rows, columns = layout.grid
        terms = torch.cat(_folded(on_rows, rows) + _folded(on_columns, columns), dim=-1)
        return position._replace(row_column_terms=terms)


class Layer(stock.SamVisionLayer):
    def forward(self, x: Tensor, layout: Layout, attended_grid: list[int]) -> Tensor:  # type: ignore[override]
        """`x` is (batch, rows, columns, width), and attention sees it continued to `attended_grid`."""
        rows, columns = x.shape[1:3]
        attended, _ = self.attn(_continued(self.layer_norm1(x), attended_grid), layout)
        x = x + attended[:, :rows, :columns]
        return x + self.mlp(self.layer_norm2(x))


class PatchEmbeddings(stock.SamPatchEmbeddings):
    def forward(self, pixel_values: Tensor) -> Tensor:
        """The patches of the photo and of its margin, (batch, rows, columns, width)."""
        height, width = pixel_values.shape[2:]
        patch, canvas = self.patch_size[0], max(height, width)
        if canvas % patch:
            raise ValueError(
                f"The longer side of a {height} x {width} input is no multiple of {patch}, so its masks would not "
                "line up. Make the processor with timm_rope_vit.sam_processor."
            )
        below, right = (min(-side % patch + MARGIN * patch, canvas - side) for side in (height, width))
        return self.projection(F.pad(pixel_values, (0, right, 0, below))).permute(0, 2, 3, 1)


class SamVisionEncoder(stock.SamVisionEncoder):
    @merge_with_config_defaults
    @capture_outputs(tie_last_hidden_states=False)
    def forward(self, pixel_values: Tensor, **kwargs: Any) -> stock.SamVisionEncoderOutput:
        """The embedding covers the whole canvas, since the decoder relies on the padding too."""
        x = self.patch_embed(pixel_values).contiguous()
        grid = list(x.shape[1:3])
        canvas = [max(grid)] * 2
        if self.pos_embed is not None:
            x = x + _stretched(self.pos_embed, canvas)[:, : grid[0], : grid[1]]
        whole = grid_layout(x.flatten(1, 2), grid, 0, None, None), grid
        windowed = _in_windows(x, self.config.window_size) if self.config.window_size else whole
        for layer in self.layers:
            x = layer(x, *(windowed if layer.window_size else whole))
        return stock.SamVisionEncoderOutput(last_hidden_state=self.neck(_continued(x, canvas)))


def _in_windows(x: Tensor, window: int) -> tuple[Layout, list[int]]:
    """The layout of the windows that `x` reaches into, and the part of the canvas that they cover."""
    canvas = max(x.shape[1:3])
    covered = [min(math.ceil(side / window) * window, canvas) for side in x.shape[1:3]]
    tokens = _continued(x, covered).flatten(1, 2)
    return in_padded_windows(grid_layout(tokens, covered, 0, None, None), [window, window], tokens), covered


def _stretched(embedding: Tensor, grid: list[int]) -> Tensor:
    return resample_embedding(embedding.flatten(1, 2), list(embedding.shape[1:3]), grid).unflatten(1, grid)


def _continued(x: Tensor, grid: list[int]) -> Tensor:
    """Grow (batch, rows, columns, width) to `grid` by repeating its last row and column."""
    for dim, side in enumerate(grid, start=1):
        if x.shape[dim] < side:
            shape = list(x.shape)
            shape[dim] = side - x.shape[dim]
            x = torch.cat((x, x.narrow(dim, -1, 1).expand(shape)), dim)
    return x


def _folded(bias: Tensor, kept: int) -> list[Tensor]:
    """The pieces of a bias on the first `kept` lines of keys, where the last one also stands for those after it.

    Under a softmax, copies of a key weigh as much as one key with the log-sum-exp of their biases.
    """
    if kept == bias.shape[-1]:
        return [bias]
    return [bias[..., : kept - 1], bias[..., kept - 1 :].logsumexp(dim=-1, keepdim=True).to(bias.dtype)]
