"""A Swin Transformer for images of any size, with either position encoding in its windows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import (
    GELU,
    ClassifierHead,
    LayerNorm,
    calculate_drop_path_rates,
    get_device_dtype,
    register_notrace_module,
)
from torch import Tensor, nn

from .._timm_private import checkpoint, feature_take_indices, update_model_args
from ..layers.checks import as_size
from ..layers.encodings import Position
from ..layers.mlp import Mlp
from ..layers.patch_embed import PatchEmbed
from ..layers.window_attention import WindowAttention
from ..ops.eager import allows_fast_paths, has_hooks, is_dynamic
from .backbone import Backbone, BlockBase

WindowSize = int | Sequence[int] | Sequence[Sequence[int]]

_SLICE_ELEMENTS = 640_000  # of a stage's input; the widest tensor of such a slice is about 10 MB


class Block(BlockBase):
    def forward(self, x: Tensor) -> Tensor:
        return self._finish(x, self.attn(self.norm1(x)))


@register_notrace_module
class PatchMerging(nn.Module):
    """Halve a (batch, height, width, dim) map and double its channels. Zeros complete an odd side."""

    def __init__(self, dim: int, norm_layer: Callable[..., nn.Module], **dd: Any) -> None:
        super().__init__()
        self.norm = norm_layer(4 * dim, **dd)
        self.reduction = nn.Linear(4 * dim, 2 * dim, bias=False, **dd)

    def forward(self, x: Tensor) -> Tensor:
        batch, height, width, dim = x.shape
        rows, columns = (height + 1) // 2, (width + 1) // 2
        if is_dynamic(height, width) or height % 2 == 1 or width % 2 == 1:
            x = F.pad(x, (0, 0, 0, 2 * columns - width, 0, 2 * rows - height))
        # b (h dy) (w dx) c -> b h w (dx dy c)
        x = x.reshape(batch, rows, 2, columns, 2, dim).permute(0, 1, 3, 4, 2, 5).flatten(3)
        return self.reduction(self.norm(x))


class Stage(nn.Module):
    def __init__(self, downsample: nn.Module, blocks: Sequence[Block]) -> None:
        super().__init__()
        self.downsample = downsample
        self.blocks = nn.Sequential(*blocks)
        self.grad_checkpointing = False

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if self._runs_in_slices(x):
                return torch.cat([self._run(part) for part in x.split(max(1, _SLICE_ELEMENTS // x[0].numel()))])
        return self._run(x)

    @torch.jit.unused
    def _runs_in_slices(self, x: Tensor) -> bool:
        """On a CPU, a few images at a time stay in cache and reuse their memory. A hook must see the whole batch."""
        is_inference = allows_fast_paths(x) and not self.training and not torch.is_grad_enabled()
        is_large = is_inference and x.is_cpu and len(x) > 1 and x.numel() > _SLICE_ELEMENTS
        return is_large and not any(has_hooks(module) for module in self.modules() if module is not self)

    def _run(self, x: Tensor) -> Tensor:
        x = self.downsample(x)
        for block in self.blocks:
            if self.grad_checkpointing and not torch.jit.is_scripting():
                x = checkpoint(block, x)
            else:
                x = block(x)
        return x


class SwinTransformer(Backbone):
    """Swin (v1) with RoPE, a relative bias or both, in window-local coordinates.

    Arguments that timm's `SwinTransformer` also has mean the same here, and the position arguments
    are those of our `VisionTransformer`. RoPE's training grid is the window.

    Args:
        window_size: One number or (height, width) for all stages, or a list with one for each.
    """

    def __init__(
        self,
        *,
        img_size: int | tuple[int, int] = 224,
        patch_size: int | tuple[int, int] = 4,
        in_chans: int = 3,
        num_classes: int = 1000,
        global_pool: str = "avg",
        embed_dim: int = 96,
        depths: Sequence[int] = (2, 2, 6, 2),
        num_heads: Sequence[int] = (3, 6, 12, 24),
        window_size: WindowSize = 7,
        mlp_ratio: float = 4.0,
        rope: str = "none",
        rope_theta: float = 50.0,
        rope_axes: str = "xy",
        rope_coords: str = "index",
        rel_bias: str = "none",
        abs_pos: bool = False,
        qkv_bias: bool = True,
        qk_norm: bool = False,
        init_values: float | None = None,
        norm_eps: float = 1e-5,
        drop_rate: float = 0.0,
        proj_drop_rate: float = 0.0,
        attn_drop_rate: float = 0.0,
        drop_path_rate: float = 0.1,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if len(depths) != len(num_heads):
            raise ValueError(f"depths={depths} and num_heads={num_heads} need one entry each per stage.")
        dd: dict[str, Any] = {"device": device, "dtype": dtype}
        position = Position(rope, rope_theta, rope_axes, rope_coords, rel_bias)
        norm = partial(LayerNorm, eps=norm_eps)
        super().__init__(PatchEmbed(img_size, patch_size, in_chans, embed_dim, norm, **dd), abs_pos, num_classes, **dd)
        dims = [embed_dim * 2**i for i in range(len(depths))]
        self.window_sizes = _per_stage(window_size, len(depths))
        self.num_features = dims[-1]
        self.global_pool = global_pool
        self.output_fmt = "NHWC"

        def block(stage: int, index: int, drop_path: float) -> Block:
            dim, heads, window = dims[stage], num_heads[stage], self.window_sizes[stage]
            attn = WindowAttention(
                dim,
                heads,
                window,
                shifted=index % 2 == 1,
                qkv_bias=qkv_bias,
                qk_norm=qk_norm,
                attn_drop=attn_drop_rate,
                proj_drop=proj_drop_rate,
                norm_layer=norm,
                **position.build(dim, heads, window, 0, **dd),
                **dd,
            )
            mlp = Mlp(dim, int(dim * mlp_ratio), act_layer=GELU, drop=proj_drop_rate, **dd)
            return Block(dim, attn, mlp, norm, init_values, drop_path, **dd)

        self.layers = nn.Sequential()
        self.feature_info: list[dict[str, Any]] = []
        drop_paths: Any = calculate_drop_path_rates(drop_path_rate, list(depths), stagewise=True)
        for i, rates in enumerate(drop_paths):
            downsample = PatchMerging(dims[i - 1], norm, **dd) if i else nn.Identity()
            self.layers.append(Stage(downsample, [block(i, j, rate) for j, rate in enumerate(rates)]))
            reduction = max(self.patch_embed.patch_size) * 2**i
            self.feature_info.append({"module": f"layers.{i}", "num_chs": dims[i], "reduction": reduction})
        self.norm: nn.Module = norm(self.num_features, **dd)
        self.head = ClassifierHead(self.num_features, num_classes, global_pool, drop_rate, input_fmt="NHWC", **dd)
        self.head_hidden_size = self.head.num_features
        self.init_weights(needs_reset=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))

    def forward_features(self, x: Tensor) -> Tensor:
        """Images -> (batch, rows, columns, num_features)."""
        return self.norm(self.layers(self._patches(x)))

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        return self.head(x, pre_logits=True) if pre_logits else self.head(x)

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | list[int] | None = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """The outputs of chosen stages, as in timm. `norm` applies to the last stage, the only one it fits."""
        if output_fmt not in ("NCHW", "NHWC"):
            raise ValueError(f"output_fmt must be NCHW or NHWC, not {output_fmt}.")
        take, last = feature_take_indices(len(self.layers), indices)
        final = len(self.layers) - 1
        x = self._patches(x)
        features: list[Tensor] = []
        for i, stage in enumerate(self.layers):
            if i <= last or not stop_early:
                x = stage(x)
                if i in take:
                    y = self.norm(x) if norm and i == final else x
                    features.append(y.permute(0, 3, 1, 2).contiguous() if output_fmt == "NCHW" else y)
        if intermediates_only:
            return features
        return self.norm(x) if last == final or not stop_early else x, features

    @torch.jit.ignore
    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        blocks = [(r"^layers\.(\d+)\.downsample", (0,)), (r"^layers\.(\d+)\.blocks\.(\d+)", None), (r"^norm", (99999,))]
        return {"stem": r"^(?:patch_embed|pos_embed)", "blocks": r"^layers\.(\d+)" if coarse else blocks}

    @torch.jit.ignore
    def set_grad_checkpointing(self, enable: bool = True) -> None:
        for module in self.modules():
            if isinstance(module, Stage):
                module.grad_checkpointing = enable

    @torch.jit.ignore
    def get_classifier(self) -> nn.Module:
        return self.head.fc

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        self.head.reset(num_classes, pool_type=global_pool, in_features=self.num_features, **get_device_dtype(self))
        self.num_classes = num_classes
        self.head_hidden_size = self.head.num_features
        if global_pool is not None:
            self.global_pool = global_pool

    def prune_intermediate_layers(
        self, indices: int | list[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        """Drop what the chosen stages' outputs do not need, and return their indices."""
        take, last = feature_take_indices(len(self.layers), indices)
        narrower = last < len(self.layers) - 1  # the norm and the head no longer fit
        self.layers = nn.Sequential(*list(self.layers)[: last + 1])
        self.window_sizes = self.window_sizes[: last + 1]
        self.num_features = self.feature_info[last]["num_chs"]
        if prune_norm or narrower:
            self.norm = nn.Identity().train(self.training)
        if prune_head or narrower:
            self.reset_classifier(0, "")
        return take

    def set_input_size(
        self,
        img_size: int | tuple[int, int] | None = None,
        patch_size: int | tuple[int, int] | None = None,
        window_size: WindowSize | None = None,
        window_ratio: int | None = None,
    ) -> None:
        """Record another nominal size. Unlike in timm, the window changes only if you ask.

        Args:
            img_size: The new nominal size.
            patch_size: A new patch size; the stem's kernel is resampled.
            window_size: A new window. Bias tables are stretched; RoPE keeps its training grid.
            window_ratio: Instead of `window_size`, the grid of patches divided by this (8 in the paper).
        """
        if window_size is not None and window_ratio is not None:
            raise ValueError("Pass window_size or window_ratio, not both.")
        windows = self.window_sizes if window_size is None else _per_stage(window_size, len(self.layers))
        self._resize_stem(img_size, patch_size)
        for i, info in enumerate(self.feature_info):
            info["reduction"] = max(self.patch_embed.patch_size) * 2**i
        if window_ratio is not None:
            windows = _per_stage([max(side // window_ratio, 1) for side in self.patch_embed.grid_size], len(windows))
        if windows != self.window_sizes:
            self.window_sizes = windows
            update_model_args(self, window_size=windows)
            for stage, window in zip(self.layers, windows, strict=True):
                for module in stage.modules():
                    if isinstance(module, WindowAttention):
                        module.set_window_size(window)


def _per_stage(window_size: Any, stages: int) -> list[tuple[int, int]]:
    """As in timm, two numbers are always one (height, width), never two stages."""
    if not isinstance(window_size, Sequence) or (len(window_size) == 2 and isinstance(window_size[0], int)):
        window_size = [window_size] * stages
    if len(window_size) != stages:
        raise ValueError(f"window_size must be one size, or one for each of the {stages} stages, not {window_size}.")
    return [as_size("window_size", window) for window in window_size]
