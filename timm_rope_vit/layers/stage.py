"""A Swin stage: halve the map, then run blocks in plain and shifted windows by turns."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.grid import volume, zero_outside
from ..ops.modes import is_dynamic, leaf
from ..ops.windows import window_layouts
from ..own_format import fit_window, size_buffer
from ..system.timm_private import checkpoint
from .attention import Attention


class PatchMerging(nn.Module):
    """Halve the height and width of (..., height, width, dim), and double dim. Zeros complete an odd side."""

    def __init__(self, dim: int, norm_layer: Callable[..., nn.Module], post_norm: bool, **dd: Any) -> None:
        super().__init__()
        self.post_norm = post_norm
        self.norm = norm_layer((2 if post_norm else 4) * dim, **dd)
        self.reduction = nn.Linear(4 * dim, 2 * dim, bias=False, **dd)

    def forward(self, x: Tensor) -> Tensor:
        x = _stack_neighbours(x)
        return self.norm(self.reduction(x)) if self.post_norm else self.reduction(self.norm(x))


@leaf
def _stack_neighbours(x: Tensor) -> Tensor:
    leading, (height, width, dim) = list(x.shape[:-3]), x.shape[-3:]
    rows, columns = (height + 1) // 2, (width + 1) // 2
    if is_dynamic([height, width]) or height % 2 == 1 or width % 2 == 1:
        x = F.pad(x, (0, 0, 0, 2 * columns - width, 0, 2 * rows - height))
    # b (h dy) (w dx) c -> b h w (dx dy c)
    x = x.reshape(volume(leading), rows, 2, columns, 2, dim).permute(0, 1, 3, 4, 2, 5)
    return x.reshape(leading + [rows, columns, 4 * dim])


@leaf
def merged_extents(extents: Tensor | None, merges: int) -> Tensor | None:
    """Each image's own map after some merges."""
    if extents is None:
        return None
    return torch.cat((extents[:, :-2], (extents[:, -2:] + ((1 << merges) - 1)) // (1 << merges)), dim=1)


class Stage(nn.Module):
    def __init__(
        self, downsample: nn.Module, blocks: Sequence[Any], window: tuple[int, ...], always_shifts: bool = False
    ) -> None:
        super().__init__()
        self.downsample = downsample
        self.blocks = nn.ModuleList(blocks)
        self.window_size, self.always_shifts = window, always_shifts
        self.has_table = any(block.attn.has_table() for block in blocks)
        self.is_cosine = any(block.attn.cosine is not None for block in blocks)
        self.grad_checkpointing = False
        self.register_load_state_dict_pre_hook(fit_window)

    def forward(self, x: Tensor, extents: Tensor | None = None) -> Tensor:
        """In a batch of mixed sizes, padding comes and goes as zeros, and `extents` are each image's own result."""
        x = self.downsample(x)
        layouts = window_layouts(x, list(self.window_size), self.has_table, self.is_cosine, extents, self.always_shifts)
        for i, block in enumerate(self.blocks):
            if self.grad_checkpointing and not torch.jit.is_scripting():
                x = checkpoint(block, x, layouts[i % 2])
            else:
                x = block(x, layouts[i % 2])
        return zero_outside(x, extents, -1)

    def set_window_size(self, window: tuple[int, ...]) -> None:
        self.window_size = window
        self.record_window()
        for module in self.modules():
            if callable(resize := getattr(module, "set_grid", None)):
                resize(window)

    def record_window(self) -> None:
        """Save the window with each attention, so that loading can refuse another."""
        for module in self.modules():
            if isinstance(module, Attention):
                beside = module.window if hasattr(module, "window") else module.qkv.weight
                module.register_buffer("window", size_buffer(self.window_size, beside.device))  # type: ignore[arg-type]
