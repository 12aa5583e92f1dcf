"""The attention that a model really pays, laid out on the image."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal

import torch
from einops import rearrange
from torch import Tensor, nn

from ..layers.attention import Attention
from ..layout.layout import Gather, Layout
from ..models.backbone import Backbone, BlockInfo
from ..models.timm_api import evaluating

Query = Literal["mean", "class", "all"] | tuple[int, int]


@torch.no_grad()
def attention_maps(
    model: nn.Module, images: Tensor, blocks: int | Sequence[int] | None = None, query: Query = "mean"
) -> dict[str, Tensor]:
    """Attention weights, rotation, bias and window masks included, whichever back end is active.

    A ViT's map sums to less than one by the weight that falls on prefix tokens. A Swin's map has the
    resolution of its block's stage, and is zero outside the query's window.

    Args:
        model: One of our models. It runs once, in eval mode, and is left as it was.
        images: (batch, channels, height, width), preprocessed.
        blocks: Block indices, counted through all stages; negative from the end. None takes all.
        query: Whose attention to return. `"mean"` averages over the patches, `"class"` is a ViT's
            class token, `(y, x)` is the patch under that pixel, and `"all"` keeps every patch.

    Returns:
        Block name -> (batch, heads, rows, columns), or for `"all"`
        (batch, heads, query row, query column, key row, key column).
    """
    if not isinstance(model, Backbone):
        raise ValueError(f"attention_maps takes a timm_rope_vit model; convert this {type(model).__name__} first.")
    if model.patch_embed.num_axes != 2:
        raise ValueError("attention_maps draws on images. For three axes, hook attn_drop under the math back end.")
    _check_query(query, model, images)
    infos = model.describe_blocks(images.shape[2:])
    indices = range(len(infos)) if blocks is None else [blocks] if isinstance(blocks, int) else blocks
    if not all(-len(infos) <= index < len(infos) for index in indices):
        raise ValueError(f"The model has blocks 0 to {len(infos) - 1}, not {blocks}.")
    chosen = {infos[index].name: infos[index] for index in indices}

    maps: dict[str, Tensor] = {}
    with evaluating(model), ExitStack() as undo:
        for name, info in chosen.items():
            own_query = query if isinstance(query, str) else _token_under(query, info)
            undo.enter_context(_recording(info.block.attn, info.grid, own_query, partial(maps.__setitem__, name)))
        model(images)
    return {name: maps[name] for name in chosen}


def _token_under(pixel: tuple[int, int], info: BlockInfo) -> tuple[int, int]:
    """Or the nearest one, where the stem drops an edge."""
    row, column = (min(at // step, side - 1) for at, step, side in zip(pixel, info.stride, info.grid, strict=True))
    return row, column


@contextmanager
def _recording(layer: Attention, grid: Sequence[int], query: Query, keep: Callable[[Tensor], None]) -> Iterator[None]:
    """Send a layer's weights through `attn_drop`, and reduce them to a map before the next layer runs."""
    call: dict[str, Any] = {}

    def note_call(_: nn.Module, args: tuple[Tensor], kwargs: dict[str, Any]) -> None:
        call.update(kwargs)

    def reduce(_: nn.Module, args: tuple[Tensor]) -> None:
        layout, weights = call["layout"], args[0]
        if layout.windows is None:
            keep(_global_map(weights, layout, query))
        else:
            keep(_window_map(weights, layout.windows, grid, query))

    with (
        layer.register_forward_pre_hook(note_call, with_kwargs=True),
        layer.attn_drop.register_forward_pre_hook(reduce),
    ):
        was_fused, layer.fused_attn = layer.fused_attn, False
        try:
            yield
        finally:
            layer.fused_attn = was_fused


def _check_query(query: Query, model: Backbone, images: Tensor) -> None:
    if query == "class" and not getattr(model, "has_class_token", False):
        raise ValueError('This model has no class token; use query="mean" or a pixel.')
    if isinstance(query, str):
        is_valid = query in ("mean", "class", "all")
    else:
        is_valid = len(query) == 2 and all(0 <= at < side for at, side in zip(query, images.shape[-2:], strict=True))
    if not is_valid:
        raise ValueError(f'query must be "mean", "class", "all" or a pixel (y, x) of the image, not {query!r}.')


def _global_map(weights: Tensor, layout: Layout, query: Query) -> Tensor:
    grid = layout.grid
    weights = weights[..., layout.num_prefix :].unflatten(-1, grid)
    if query == "class":
        return weights[:, :, 0].clone()
    weights = weights[:, :, layout.num_prefix :].unflatten(2, grid)
    if isinstance(query, str):
        return weights if query == "all" else weights.mean(dim=(2, 3))
    return weights[:, :, query[0], query[1]].clone()


def _window_map(weights: Tensor, windows: Gather, grid: Sequence[int], query: Query) -> Tensor:
    weights = weights.unflatten(0, (-1, len(windows.token_of_slot)))
    if windows.empty_slots is not None:  # SAM attends to its padding, which lies off the map
        weights = weights.masked_fill(windows.empty_slots.view(weights.shape[1], 1, 1, -1), 0.0)
    # One row per real token, over the slots of its own window. Padding holds weight zero there.
    rows = rearrange(weights, "b window head query key -> b head (window query) key")[:, :, windows.slot_of_token]
    keys = windows.token_of_slot[windows.slot_of_token // weights.shape[-1]]  # (tokens, slots)
    tokens = len(keys)
    if query == "all":
        dense = rows.new_zeros(*rows.shape[:3], tokens).scatter_add_(3, keys.expand_as(rows), rows)
        return dense.unflatten(3, grid).unflatten(2, grid)
    if isinstance(query, str):
        rows, keys = rows.flatten(2) / tokens, keys.flatten()
    else:
        token = query[0] * grid[1] + query[1]
        rows, keys = rows[:, :, token], keys[token]
    return rows.new_zeros(*rows.shape[:2], tokens).index_add_(2, keys, rows).unflatten(2, grid)
