"""SAM's prompts on a canvas of any size. They are given in the pixels of the model's input.

A prompt is encoded as a share of the canvas, but transformers' prompt encoder is never shown the image. So the sparse
embeddings keep the prompts that they came from, and the decoder, which sees both, moves them to the image's canvas.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.sam import modeling_sam as stock

from ..layout.grid import grid_coords

_MASK_ZOOM = 4  # a mask's pixels along the side of a patch
_DECODER_ARGUMENTS = (
    "image_embeddings",
    "image_positional_embeddings",
    "sparse_prompt_embeddings",
    "dense_prompt_embeddings",
    "multimask_output",
    "attention_similarity",
    "target_embedding",
)


class PromptEncoder(stock.SamPromptEncoder):
    def forward(  # type: ignore[override]
        self,
        input_points: Tensor | None,
        input_labels: Tensor | None,
        input_boxes: Tensor | None,
        input_masks: Tensor | None,
        side: int | None = None,
    ) -> tuple[Tensor | None, Tensor]:
        """Encode for a canvas of `side` patches: by default the one that the masks cover, or else the stock one."""
        if side is None and input_masks is not None:
            side = math.ceil(max(input_masks.shape[-2:]) / _MASK_ZOOM)
        side = side or self.image_embedding_size[0]
        masks = None if input_masks is None else _on_canvas(input_masks, _MASK_ZOOM * side)
        sparse, dense = self.encode(input_points, input_labels, input_boxes, masks, side)
        if sparse is not None:
            sparse.sam_prompts = (input_points, input_labels, input_boxes, side)
        return sparse, dense

    def encode(
        self, points: Any, labels: Any, boxes: Tensor | None, masks: Tensor | None, side: int
    ) -> tuple[Any, Tensor]:
        zoom = self.image_embedding_size[0] / side
        if zoom != 1:  # a coordinate names a pixel, whose centre is half a pixel further
            points, boxes = (None if at is None else (at + 0.5) * zoom - 0.5 for at in (points, boxes))
        sparse, dense = super().forward(points, labels, boxes, masks)
        return sparse, dense[..., :1, :1].expand(-1, -1, side, side) if masks is None else dense


class SamModel(stock.SamModel):
    """`save_pretrained` records this class's name, so it keeps transformers'."""

    @torch.no_grad()
    def get_prompt_embeddings(
        self,
        input_points: Tensor | None = None,
        input_labels: Tensor | None = None,
        input_boxes: Tensor | None = None,
        input_masks: Tensor | None = None,
        size: int | None = None,
    ) -> tuple[Tensor | None, Tensor]:
        """With the processor's `size`, the embeddings are final, and may be sliced, joined or moved."""
        patch, _ = self.vision_encoder.patch_embed.projection.stride
        side = None if size is None else size // patch
        return self.prompt_encoder(input_points, input_labels, input_boxes, input_masks, side)


def fit_decoder_inputs(
    prompt_encoder: PromptEncoder, encoding: nn.Module, decoder: nn.Module, args: tuple, kwargs: dict[str, Any]
) -> tuple[tuple, dict[str, Any]]:
    """The decoder's pre-hook, which brings the position map and the prompts to the canvas of the image's embedding."""
    inputs = dict(zip(_DECODER_ARGUMENTS, args, strict=False)) | kwargs
    image, position, sparse, dense = (inputs[name] for name in _DECODER_ARGUMENTS[:4])
    rows, side = image.shape[2:]
    if rows != side:
        raise ValueError(
            f"SAM's decoder needs the embedding of a whole square, not of {rows} x {side} patches. "
            "Compute it with this model's get_image_embeddings."
        )
    if position.shape[-1] != side:
        centres = (grid_coords([side, side], image.device).flip(1) + 0.5) / side  # x first, as shares of the canvas
        position = encoding(centres).t().unflatten(1, (side, side)).expand(len(image), -1, -1, -1)
    if sparse is not None:
        sparse = _moved(sparse, dense, prompt_encoder, side)
    if dense.shape[-1] != side:
        dense = F.interpolate(dense, side, mode="bilinear")
    inputs.update(image_positional_embeddings=position, sparse_prompt_embeddings=sparse, dense_prompt_embeddings=dense)
    return tuple(inputs.pop(name) for name in _DECODER_ARGUMENTS[: len(args)]), inputs


def _moved(sparse: Tensor, dense: Tensor, prompt_encoder: PromptEncoder, side: int) -> Tensor:
    """The sparse embeddings on a canvas of `side` patches."""
    if hasattr(sparse, "sam_prompts"):
        points, labels, boxes, old_side = sparse.sam_prompts
        if old_side == side:
            return sparse
        old, new = (prompt_encoder.encode(points, labels, boxes, None, at)[0] for at in (old_side, side))
        return sparse - old + new  # which keeps what the caller has added in place
    stock_side = prompt_encoder.image_embedding_size[0]
    old_side = dense.shape[-1] if dense.shape[-1] > 1 else stock_side  # one cell is broadcast, and tells no size
    if old_side != side:
        patch = prompt_encoder.input_image_size // stock_side
        raise ValueError(
            f"These prompts were encoded for an image of {old_side * patch} px and then changed, but the image has "
            f"{side * patch} px. Pass size={side * patch} to get_prompt_embeddings."
        )
    return sparse


def _on_canvas(masks: Tensor, side: int) -> Tensor:
    """(batch, 1, height, width) -> (batch, 1, side, side), continued from the bottom or right edge."""
    height, width = masks.shape[-2:]
    if height == width == side:
        return masks
    longer = max(height, width)
    square = F.pad(masks, (0, longer - width, 0, longer - height), mode="replicate")
    return F.interpolate(square, side, mode="bilinear")
