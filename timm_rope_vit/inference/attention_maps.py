"""The attention that a model really pays, laid out on the image."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from einops import rearrange
from torch import Tensor, nn

from ..layers.attention import Attention, AttentionBase
from ..layers.window_attention import WindowAttention
from ..models.backbone import Backbone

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
    _check_query(query, model, images)
    layers = [(name, module) for name, module in model.named_modules() if isinstance(module, AttentionBase)]
    indices = range(len(layers)) if blocks is None else [blocks] if isinstance(blocks, int) else blocks
    if not all(-len(layers) <= index < len(layers) for index in indices):
        raise ValueError(f"The model has blocks 0 to {len(layers) - 1}, not {blocks}.")
    chosen = dict(layers[index] for index in indices)

    inputs: dict[nn.Module, tuple[Any, ...]] = {}
    hooks = [layer.register_forward_pre_hook(inputs.__setitem__) for layer in chosen.values()]
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()(images)
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in modes.items():
            module.training = training

    maps = {}
    for name, layer in chosen.items():
        halvings = int(name.split(".")[1]) if isinstance(layer, WindowAttention) else 0
        tall, wide = (side << halvings for side in model.patch_embed.patch_size)
        patch = query if isinstance(query, str) else (query[0] // tall, query[1] // wide)
        if isinstance(layer, Attention):
            maps[name.removesuffix(".attn")] = _global_map(layer, inputs[layer][0], inputs[layer][1], patch)
        elif isinstance(layer, WindowAttention):
            maps[name.removesuffix(".attn")] = _window_map(layer, inputs[layer][0], patch)
    return maps


def _check_query(query: Query, model: Backbone, images: Tensor) -> None:
    if query == "class" and not getattr(model, "has_class_token", False):
        raise ValueError('This model has no class token; use query="mean" or a pixel.')
    if isinstance(query, str):
        is_valid = query in ("mean", "class", "all")
    else:
        is_valid = len(query) == 2 and all(0 <= at < side for at, side in zip(query, images.shape[-2:], strict=True))
    if not is_valid:
        raise ValueError(f'query must be "mean", "class", "all" or a pixel (y, x) of the image, not {query!r}.')


def _global_map(layer: Attention, x: Tensor, grid: tuple[int, int], query: Query) -> Tensor:
    weights = layer._weights(x, grid)[..., layer.num_prefix_tokens :].unflatten(-1, grid)
    if query == "class":
        return weights[:, :, 0].clone()
    weights = weights[:, :, layer.num_prefix_tokens :].unflatten(2, grid)
    if isinstance(query, str):
        return weights if query == "all" else weights.mean(dim=(2, 3))
    row, column = (min(at, side - 1) for at, side in zip(query, grid, strict=True))  # the stem may drop an edge
    return weights[:, :, row, column].clone()


def _window_map(layer: WindowAttention, x: Tensor, query: Query) -> Tensor:
    grid = (x.shape[1], x.shape[2])
    weights, windows = layer._weights(x)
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
