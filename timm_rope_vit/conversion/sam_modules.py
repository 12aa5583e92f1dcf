"""transformers' SAM classes with our attention, for images of any shape. They add no weights and rename none.

SAM works on a square canvas. Here the canvas is as large as the input's longer side: every encoding of position is
stretched to it, and then cropped to the part that the input fills, as under `coords="index"`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.sam import modeling_sam as stock
from transformers.utils.generic import merge_with_config_defaults
from transformers.utils.output_capturing import capture_outputs

from ..ops.attention import attend
from ..ops.gather import into_windows, out_of_windows
from ..ops.grid import grid_coords
from ..ops.layout import Layout, grid_layout
from ..ops.position import position_terms
from ..ops.resample import resample_embedding, resample_offsets
from ..ops.windows import in_padded_windows

_MASK_ZOOM = 4  # a mask's pixels along the side of a patch


class Attention(stock.SamVisionAttention):
    def forward(self, x: Tensor, layout: Layout) -> tuple[Tensor, None]:  # type: ignore[override]
        tokens = into_windows(x.flatten(1, 2), layout)
        qkv = self.qkv(tokens).unflatten(2, (3, self.num_attention_heads, -1))
        vectors = self._vectors(layout.grid) if self.use_rel_pos else None
        position = position_terms(qkv, layout, None, vectors, None, reads_queries=True)
        y = attend(qkv, position, layout, self.scale, self.dropout if self.training else 0.0)
        return out_of_windows(self.proj(y.flatten(2)), layout, x).view_as(x), None

    def _vectors(self, grid: list[int]) -> Tensor:
        """One for each dy, and then for each dx."""
        on_canvas = [resample_offsets(table, [max(grid)], 0) for table in (self.rel_pos_h, self.rel_pos_w)]
        return torch.cat(
            [resample_offsets(table, grid, axis, keeps_scale=True) for axis, table in enumerate(on_canvas)]
        )


class Layer(stock.SamVisionLayer):
    def forward(self, x: Tensor, layout: Layout) -> Tensor:  # type: ignore[override]
        """`x` is (batch, rows, columns, width)."""
        x = x + self.attn(self.layer_norm1(x), layout)[0]
        return x + self.mlp(self.layer_norm2(x))


class PatchEmbeddings(stock.SamPatchEmbeddings):
    def forward(self, pixel_values: Tensor) -> Tensor:
        (height, width), (patch, _) = pixel_values.shape[2:], self.patch_size
        if max(height, width) % patch:
            raise ValueError(
                f"The longer side of a {height} x {width} input is no multiple of {patch}, so its masks would not "
                "line up. Give the processor another longest_edge."
            )
        return self.projection(F.pad(pixel_values, (0, -width % patch, 0, -height % patch))).permute(0, 2, 3, 1)


class SamVisionEncoder(stock.SamVisionEncoder):
    @merge_with_config_defaults
    @capture_outputs(tie_last_hidden_states=False)
    def forward(self, pixel_values: Tensor, **kwargs: Any) -> Any:
        x = self.patch_embed(pixel_values).contiguous()
        grid = list(x.shape[1:3])
        if self.pos_embed is not None:
            x = x + self._embedding(grid)
        tokens = x.flatten(1, 2)
        whole = grid_layout(tokens, grid, 0, None, None)
        side = self.config.window_size
        windowed = in_padded_windows(whole, [side, side], tokens) if side else whole
        for layer in self.layers:
            x = layer(x, windowed if layer.window_size else whole)
        return stock.SamVisionEncoderOutput(last_hidden_state=self.neck(x))

    def _embedding(self, grid: list[int]) -> Tensor:
        stored: Any = self.pos_embed
        canvas = [max(grid)] * 2
        on_canvas = resample_embedding(stored.flatten(1, 2), list(stored.shape[1:3]), canvas).unflatten(1, canvas)
        return on_canvas[:, : grid[0], : grid[1]]


class SamModel(stock.SamModel):
    """`save_pretrained` records this class's name, so it keeps transformers'."""

    def forward(
        self,
        pixel_values: Tensor | None = None,
        input_points: Tensor | None = None,
        input_labels: Tensor | None = None,
        input_boxes: Tensor | None = None,
        input_masks: Tensor | None = None,
        image_embeddings: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Prompts are in the pixels of the input, and `pred_masks` cover its canvas, as the processor expects."""
        config: Any = self.config.prompt_encoder_config
        side = config.image_embedding_size
        if pixel_values is not None:
            side = max(pixel_values.shape[2:]) // config.patch_size
        elif image_embeddings is not None:
            side = max(image_embeddings.shape[2:])
        zoom = config.image_embedding_size / side  # the prompt encoder knows only its own canvas
        points, boxes = (None if at is None else (at + 0.5) * zoom - 0.5 for at in (input_points, input_boxes))
        masks = None if input_masks is None else _on_canvas(input_masks, _MASK_ZOOM * side)
        return super().forward(pixel_values, points, input_labels, boxes, masks, image_embeddings, *args, **kwargs)


def crop_decoder_inputs(encoding: nn.Module, decoder: nn.Module, args: Any, inputs: dict[str, Any]) -> Any:
    """A pre-hook that fits the position map and the dense prompt to the image's embedding."""
    image, dense = inputs["image_embeddings"], inputs["dense_prompt_embeddings"]
    (rows, columns), side = image.shape[2:], max(image.shape[2:])
    centres = (grid_coords([rows, columns], image.device).flip(1) + 0.5) / side  # x first, as shares of the canvas
    position = encoding(centres).t().unflatten(1, (rows, columns)).expand(len(image), -1, -1, -1)
    is_on_canvas = dense.shape[-1] == side  # if not, it is the one vector for "no mask", at the stock size
    dense = dense[..., :rows, :columns] if is_on_canvas else dense[..., :1, :1]
    return args, inputs | {"image_positional_embeddings": position, "dense_prompt_embeddings": dense}


def pad_decoder_masks(decoder: nn.Module, args: Any, outputs: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    masks, scores = outputs
    return _on_canvas(masks, max(masks.shape[-2:])), scores


def _on_canvas(masks: Tensor, side: int) -> Tensor:
    """(batch, ..., height, width) -> (batch, ..., side, side), continued from the bottom or right edge."""
    height, width = masks.shape[-2:]
    if height == width == side:
        return masks
    longer = max(height, width)
    square = F.pad(masks.flatten(1, -3), (0, longer - width, 0, longer - height), mode="replicate")
    resized = square if longer == side else F.interpolate(square, side, mode="bilinear")
    return resized.unflatten(1, masks.shape[1:-2])
