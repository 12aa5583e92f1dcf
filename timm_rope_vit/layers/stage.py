"""A Swin stage: halve the map, then run blocks in plain and shifted windows by turns."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layout.grid import volume, zero_outside
from ..layout.windows import shifted_window_layouts
from ..system.modes import is_dynamic, leaf
from ..system.timm_private import checkpoint
from .attention import Attention
from .block import Block
from .checks import Device
from .saved_sizes import State, saved_size, size_buffer


class PatchMerging(nn.Module):
    """Halve the height and width of (..., height, width, dim), and double dim. Zeros complete an odd side."""

    def __init__(
        self,
        dim: int,
        norm_layer: Callable[..., nn.Module],
        post_norm: bool,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.post_norm = post_norm
        self.norm = norm_layer((2 if post_norm else 4) * dim, device=device, dtype=dtype)
        self.reduction = nn.Linear(4 * dim, 2 * dim, bias=False, device=device, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        x = _stack_neighbours(x)
        return self.norm(self.reduction(x)) if self.post_norm else self.reduction(self.norm(x))


@leaf
def _stack_neighbours(x: Tensor) -> Tensor:
    leading = list(x.shape[:-3])
    height, width, dim = x.shape[-3:]
    rows, columns = (height + 1) // 2, (width + 1) // 2
    if is_dynamic([height, width]) or height % 2 == 1 or width % 2 == 1:
        x = F.pad(x, (0, 0, 0, 2 * columns - width, 0, 2 * rows - height))
    # b (h dy) (w dx) c -> b h w (dx dy c)
    x = x.reshape(volume(leading), rows, 2, columns, 2, dim).permute(0, 1, 3, 4, 2, 5)
    return x.reshape(leading + [rows, columns, 4 * dim])


@leaf
def merged_grid_sizes(grid_sizes: Tensor | None, merges: int) -> Tensor | None:
    """Each image's own map after some merges."""
    if grid_sizes is None:
        return None
    step = 1 << merges
    return torch.cat((grid_sizes[:, :-2], (grid_sizes[:, -2:] + (step - 1)) // step), dim=1)


class Stage(nn.Module):
    def __init__(
        self, downsample: nn.Module, blocks: Sequence[Block], window: tuple[int, ...], always_shifts: bool = False
    ) -> None:
        super().__init__()
        self.downsample = downsample
        self.blocks = nn.ModuleList(blocks)
        self.window_size, self.always_shifts = window, always_shifts
        self.has_table = any(block.attn.has_table() for block in blocks)
        self.is_cosine = any(block.attn.cosine is not None for block in blocks)
        self.grad_checkpointing = False
        self.register_load_state_dict_pre_hook(_fit_window)

    def forward(self, x: Tensor, grid_sizes: Tensor | None = None, warp: Tensor | None = None) -> Tensor:
        """In a batch of mixed sizes, padding comes and goes as zeros, and `grid_sizes` are each image's own result."""
        x = self.downsample(x)
        window = list(self.window_size)
        layouts = shifted_window_layouts(x, window, self.has_table, self.is_cosine, grid_sizes, self.always_shifts)
        if warp is not None:
            layouts = [layouts[0].warped(warp), layouts[1].warped(warp)]
        for i, block in enumerate(self.blocks):
            if self.grad_checkpointing and not torch.jit.is_scripting():
                x = checkpoint(block, x, layouts[i % 2])
            else:
                x = block(x, layouts[i % 2])
        return zero_outside(x, grid_sizes, -1)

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


def _fit_window(stage: Stage, state: State, prefix: str, *_: object) -> None:
    """Refuse weights from another window, which no weight's shape would show."""
    for key, saved in state.items():
        if key.startswith(prefix) and key.endswith(".attn.window") and not saved.is_meta:
            if (window := saved_size(saved, stage.window_size)) != stage.window_size:
                raise ValueError(
                    f"{prefix[:-1]} was trained with window_size={window}, but the model has {stage.window_size}. "
                    "Build it with the first; set_input_size(window_size=...) then changes the window."
                )
            state[key] = size_buffer(window, saved.device)
