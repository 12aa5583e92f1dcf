"""Rewrite published checkpoint layouts, and timm's, into ours.

These files record neither their grid nor, for axial RoPE, their frequencies. Ours do, so the
rewrite adds what the layout implies.
"""

import math
import re

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ..layers.rope import AxialRope, axial_frequencies
from ..layers.window_attention import WindowAttention
from .backbone import Backbone
from .swin import SwinTransformer

State = dict[str, Tensor]

_DERIVED = ("freqs_t_x", "freqs_t_y", "rope_t_x", "rope_t_y", "attn_mask", "relative_position_index")
_TABLE = "relative_position_bias_table"
_PUBLISHED_VIT_THETA = 100.0


def from_published(state: State, model: Backbone, input_size: tuple[int, int]) -> State:
    """Our layout for a RoPE-ViT, BEiT or Swin checkpoint. One of ours passes through unchanged.

    Args:
        state: The checkpoint's tensors.
        model: The model that will load them.
        input_size: The image size in the checkpoint's pretrained config.
    """
    if isinstance(model, SwinTransformer):
        return state if "layers.0.blocks.0.attn.window" in state else _published_swin(state, model)
    return _published_vit(state, model, input_size) if "blocks.0.gamma_1" in state else state


def rename_vit(state: State, grid: tuple[int, int], heads: int) -> State:
    """The layer scales, split biases, tables and shared frequencies of timm's ViT families, under our keys."""
    state = {re.sub(r"\.gamma_(\d)$", r".ls\1.gamma", k): v for k, v in state.items() if not k.endswith(_DERIVED)}
    for key in list(state):
        attn, _, name = key.rpartition(".")
        if name == "q_bias":
            q_bias, v_bias = state.pop(key), state.pop(f"{attn}.v_bias")
            state[f"{attn}.qkv.bias"] = torch.cat((q_bias, torch.zeros_like(q_bias), v_bias))
        elif name == _TABLE:
            rows = state.pop(key)
            state[f"{attn}.rel_bias.table"] = _table(rows[:-3], grid)
            state[f"{attn}.rel_bias.prefix"] = rows[-3:].t()
        elif key in ("freqs", "rope.freqs"):
            per_block = rearrange(state.pop(key).flatten(2), "xy block (h pair) -> block xy h pair", h=heads)
            state |= {f"blocks.{i}.attn.rope.freqs": freqs for i, freqs in enumerate(per_block)}
    return state


def rename_swin(state: State, windows: dict[str, tuple[int, int]]) -> State:
    """Swin's tables and frequencies under our keys, given each attention layer's window."""
    state = {k: v for k, v in state.items() if not k.endswith(_DERIVED)}
    for attn, window in windows.items():
        state[f"{attn}.window"] = size_buffer(window)
        if f"{attn}.{_TABLE}" in state:
            state[f"{attn}.rel_bias.table"] = _table(state.pop(f"{attn}.{_TABLE}"), window)
        if f"{attn}.rope_freqs" in state:
            state[f"{attn}.rope.freqs"] = state.pop(f"{attn}.rope_freqs")
            state[f"{attn}.rope.train_grid"] = size_buffer(window)
    return state


def _widen_window(state: State, attn: str, window: tuple[int, int]) -> None:
    """Undo timm's shrinking of a window to a small map: every offset of that map keeps its bias."""
    key = f"{attn}.rel_bias.table"
    if key in state:
        table = state[key]
        down, across = window[0] - (table.shape[1] + 1) // 2, window[1] - (table.shape[2] + 1) // 2
        state[key] = F.pad(table, (across, across, down, down), mode="replicate")
    for key in (f"{attn}.window", f"{attn}.rope.train_grid"):
        if key in state:
            state[key] = size_buffer(window)


def _published_vit(state: State, model: Backbone, input_size: tuple[int, int]) -> State:
    attn = model.get_submodule("blocks.0.attn")
    kernel = state.get("patch_embed.proj.weight", model.patch_embed.proj.weight).shape[2:]
    grid = (input_size[0] // kernel[0], input_size[1] // kernel[1])
    candidates = [grid, model.patch_embed.grid_size]
    rows = state.get(f"blocks.0.attn.{_TABLE}")
    if rows is not None:
        grid = _grid_of_table(len(rows) - 3, candidates)
    elif "pos_embed" in state:
        grid = _grid_of_tokens(state["pos_embed"].shape[1], candidates)
    elif "freqs_t_x" in state:
        grid = _grid_of_tokens(len(state["freqs_t_x"]), candidates)

    is_beit = rows is not None or "blocks.0.attn.q_bias" in state
    state = rename_vit(state, grid, attn.num_heads)  # type: ignore[arg-type]
    if "pos_embed" in state:
        state["pos_embed_grid"] = size_buffer(grid)
    if not is_beit:
        # Without learned frequencies this layout means the published axial ones, whatever the model asks for.
        axial = axial_frequencies(attn.head_dim, _PUBLISHED_VIT_THETA, "xy")  # type: ignore[arg-type]
        for block in [key.removesuffix(".ls1.gamma") for key in state if key.endswith(".ls1.gamma")]:
            state.setdefault(f"{block}.attn.rope.freqs", axial)
            state[f"{block}.attn.rope.train_grid"] = size_buffer(grid)
    return state


def _published_swin(state: State, model: SwinTransformer) -> State:
    if "head.weight" in state or "layers.0.downsample.reduction.weight" in state:  # the original layout
        state = {
            re.sub(r"^layers\.(\d+)(?=\.downsample)", lambda m: f"layers.{int(m[1]) + 1}", k): v
            for k, v in state.items()
        }
        state = {re.sub(r"^head\.(?=weight|bias)", "head.fc.", k): v for k, v in state.items()}

    layers = {name: module for name, module in model.named_modules() if isinstance(module, WindowAttention)}
    windows, shrunk = {}, []
    for name, layer in layers.items():
        step = 2 ** int(name.split(".")[1])
        rows, columns = (-(-side // step) for side in model.patch_embed.grid_size)
        fitted = (min(rows, layer.window_size[0]), min(columns, layer.window_size[1]))
        if f"{name}.{_TABLE}" in state:
            windows[name] = _grid_of_table(len(state[f"{name}.{_TABLE}"]), [layer.window_size, fitted])
        elif f"{name}.rope_t_x" in state:
            windows[name] = _grid_of_tokens(len(state[f"{name}.rope_t_x"]), [layer.window_size, fitted])
        else:
            windows[name] = layer.window_size
        if windows[name] == fitted != layer.window_size:
            shrunk.append(name)

    state = rename_swin(state, windows)
    for name in shrunk:
        _widen_window(state, name, layers[name].window_size)
    for name, layer in layers.items():
        freqs = state.get(f"{name}.rope.freqs")
        if isinstance(layer.rope, AxialRope) and freqs is not None and freqs.allclose(freqs[:, :1], atol=1e-6):
            state[f"{name}.rope.freqs"] = freqs[:, :1]  # the authors repeat the fixed frequencies per head
    return state


def _table(rows: Tensor, grid: tuple[int, int]) -> Tensor:
    return rearrange(rows, "(dy dx) h -> h dy dx", dy=2 * grid[0] - 1)


def size_buffer(size: tuple[int, int]) -> Tensor:
    return torch.tensor(size, device="cpu")


def _grid_of_tokens(count: int, candidates: list[tuple[int, int]]) -> tuple[int, int]:
    """The first candidate that holds `count` entries, or else the square that does."""
    for grid in (*candidates, (math.isqrt(count),) * 2):
        if grid[0] * grid[1] == count:
            return grid[0], grid[1]
    raise ValueError(
        f"The checkpoint has a position tensor of {count} entries, which fits no grid of this model. "
        "Pass the img_size and window_size that it was trained with, or use timm_rope_vit.convert."
    )


def _grid_of_table(rows: int, candidates: list[tuple[int, int]]) -> tuple[int, int]:
    down, across = _grid_of_tokens(rows, [(2 * height - 1, 2 * width - 1) for height, width in candidates])
    return (down + 1) // 2, (across + 1) // 2
