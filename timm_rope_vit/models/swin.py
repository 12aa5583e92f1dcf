"""A Swin Transformer for images of any size, with either position encoding in its windows."""

from collections.abc import Sequence
from typing import Any

import torch
from timm.layers import ClassifierHead, calculate_drop_path_rates, get_device_dtype
from torch import Tensor, nn

from ..layers.checks import as_size, as_window
from ..layers.patch_embed import PatchEmbed
from ..layers.stage import PatchMerging, Stage, merged_grid_sizes
from ..layout.grid import inside, zero_outside
from ..system.modes import leaf
from ..system.timm_private import feature_take_indices, update_model_args
from .arguments import Size, SwinArguments, WindowSize
from .backbone import Backbone, BlockInfo, blocks_in, build_block, norm_layer
from .pooling import fill_with_mean


class SwinTransformer(Backbone, arguments=SwinArguments):
    """Swin with RoPE, a relative bias or both, in window-local coordinates."""

    family = "swin"

    def __init__(self, **kwargs: Any) -> None:
        args = SwinArguments(**kwargs)
        counted_in = args.pretrained_window_sizes or [0] * len(args.depths)
        if len(args.depths) != len(args.num_heads) or len(counted_in) < len(args.depths):
            raise ValueError(f"num_heads and pretrained_window_sizes need an entry for each of depths={args.depths}.")
        dim, norm, dd = args.embed_dim, norm_layer(args), args.dd
        stem = PatchEmbed(args.img_size, args.patch_size, args.in_chans, dim, norm(dim, **dd), pad=True, **dd)
        super().__init__(args, stem)
        self.window_sizes = windows_per_stage(args.window_size, len(args.depths), stem.num_axes)
        self.num_heads = list(args.num_heads)
        self.output_fmt = "NHWC"

        self.layers, self.stage_norms = nn.Sequential(), nn.ModuleDict()
        drop_paths: Any = calculate_drop_path_rates(args.drop_path_rate, list(args.depths), stagewise=True)
        for i, (heads, window, rates) in enumerate(zip(args.num_heads, self.window_sizes, drop_paths, strict=True)):
            dim = self.num_features = args.embed_dim * 2**i
            downsample = PatchMerging(dim // 2, norm, args.post_norm, **dd) if i else nn.Identity()
            pretrained = as_size("pretrained_window_sizes", counted_in[i], stem.num_axes) if counted_in[i] else None
            blocks = [build_block(args, dim, heads, window, rate, pretrained_grid=pretrained) for rate in rates]
            self.layers.append(Stage(downsample, blocks, window, args.always_partition))
            if i in args.stage_norms:
                self.stage_norms[str(i)] = norm(dim, **dd)
            reduction = self._stride() * 2**i
            self.feature_info.append({"module": f"layers.{i}", "num_chs": dim, "reduction": reduction})
        self.norm = norm(dim, **dd) if args.final_norm else nn.Identity()
        self.head = ClassifierHead(dim, args.num_classes, args.global_pool, args.drop_rate, input_fmt="NHWC", **dd)
        self.head_hidden_size = self.head.num_features
        self.init_weights(needs_reset=False)

    def forward(self, x: Tensor, image_sizes: Tensor | None = None) -> Tensor:
        if image_sizes is None:
            return self.forward_head(self.forward_features(x))
        x, grid_sizes = self._encode(x, image_sizes)
        patch_valid = _valid_places(x, merged_grid_sizes(grid_sizes, len(self.layers) - 1))
        return self.forward_head(x, patch_valid=patch_valid)

    def forward_features(self, x: Tensor, image_sizes: Tensor | None = None) -> Tensor:
        """Images -> (batch, rows, columns, num_features).

        `image_sizes`, (batch, axes), are the sizes in pixels of images that were padded at the end of each axis.
        """
        return self._encode(x, image_sizes)[0]

    def _encode(self, x: Tensor, image_sizes: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The features, and each image's grid of patches if they differ."""
        x, grid_sizes = self._patches(x, image_sizes)
        warp = self._warp(x)
        if grid_sizes is None and warp is None:
            return self.norm(self.layers(x)), grid_sizes
        for i, stage in enumerate(self.layers):
            x = stage(x, merged_grid_sizes(grid_sizes, i), warp)
        return self._finish(x, grid_sizes), grid_sizes

    def _warp(self, x: Tensor) -> Tensor | None:
        if self.coord_augmentation is None:
            return None
        else:  # TorchScript compiles whatever follows a return
            return self.coord_augmentation(x)

    def _finish(self, x: Tensor, grid_sizes: Tensor | None) -> Tensor:
        return zero_outside(self.norm(x), merged_grid_sizes(grid_sizes, len(self.layers) - 1), -1)

    def forward_head(self, x: Tensor, pre_logits: bool = False, patch_valid: Tensor | None = None) -> Tensor:
        """`patch_valid`, (batch, rows, columns), is false on the padding, which is then not pooled."""
        if self.global_pool != "":
            x = fill_with_mean(x, patch_valid, 0, False)
            x = x.flatten(1, 2) if self.patch_embed.num_axes == 3 else x  # timm's head pools two axes
        return self.head(x, pre_logits=True) if pre_logits else self.head(x)

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | list[int] | None = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
        image_sizes: Tensor | None = None,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """The outputs of chosen stages, as in timm. `norm` applies to a last stage with no norm of its own."""
        if output_fmt not in ("NCHW", "NHWC"):
            raise ValueError(f"output_fmt must be NCHW or NHWC, not {output_fmt}.")
        take, last = feature_take_indices(len(self.layers), indices)
        final = len(self.layers) - 1
        x, grid_sizes = self._patches(x, image_sizes)
        warp = self._warp(x)
        is_plain = grid_sizes is None and warp is None
        features: list[Tensor] = []
        for i, stage in enumerate(self.layers):
            if i <= last or not stop_early:
                x = stage(x) if is_plain else stage(x, merged_grid_sizes(grid_sizes, i), warp)
                if i in take:
                    y = self._finish(x, grid_sizes) if norm and i == final else x
                    for name, stage_norm in self.stage_norms.items():  # TorchScript cannot look one up
                        if name == str(i):
                            y = zero_outside(stage_norm(x), merged_grid_sizes(grid_sizes, i), -1)
                    features.append(y.movedim(-1, 1).contiguous() if output_fmt == "NCHW" else y)
        if intermediates_only:
            return features
        ran_all_stages = last == final or not stop_early
        return self._finish(x, grid_sizes) if ran_all_stages else x, features

    def describe_blocks(self, image_size: Sequence[int] | None = None) -> list[BlockInfo]:
        stride = self.patch_embed.patch_size
        grid = self.patch_embed.dynamic_feat_size(image_size or self.patch_embed.img_size)
        infos = []
        for i, stage in enumerate(self._stages()):
            for j, block in enumerate(blocks_in(stage)):
                infos.append(BlockInfo(f"layers.{i}.blocks.{j}", block, stride, grid, "shifted", stage.window_size))
            # The next stage halves the height and the width, and keeps any depth.
            stride = (*stride[:-2], *(2 * side for side in stride[-2:]))
            grid = (*grid[:-2], *((side + 1) // 2 for side in grid[-2:]))
        return infos

    def as_feature_map(self, features: Tensor, image_size: Sequence[int]) -> Tensor:
        return features

    @torch.jit.ignore
    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        blocks = [(r"^layers\.(\d+)\.downsample", (0,)), (r"^layers\.(\d+)\.blocks\.(\d+)", None), (r"^norm", (99999,))]
        return {"stem": r"^(?:patch_embed|pos_embed)", "blocks": r"^layers\.(\d+)" if coarse else blocks}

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
        self.stage_norms = nn.ModuleDict({i: norm for i, norm in self.stage_norms.items() if int(i) in take})
        update_model_args(self, stage_norms=[int(i) for i in self.stage_norms])
        self.num_features = self.feature_info[last]["num_chs"]
        if prune_norm or narrower:
            self.norm = nn.Identity().train(self.training)
        if prune_head or narrower:
            self.reset_classifier(0, "")
        update_model_args(self, depths=[len(s.blocks) for s in self._stages()], num_heads=self.num_heads[: last + 1])
        update_model_args(self, window_size=self.window_sizes, final_norm=not isinstance(self.norm, nn.Identity))
        return take

    def set_input_size(
        self,
        img_size: Size | None = None,
        patch_size: Size | None = None,
        window_size: WindowSize | None = None,
        window_ratio: int | None = None,
    ) -> None:
        """Record another nominal size, and resample the stem's kernel to another patch size.

        Unlike in timm, the window changes only if you ask: to `window_size`, or to the grid of patches
        divided by `window_ratio` (8 in the paper). Bias tables then stretch; RoPE keeps its training grid.
        """
        if window_size is not None and window_ratio is not None:
            raise ValueError("Pass window_size or window_ratio, not both.")
        stages, axes = len(self.layers), self.patch_embed.num_axes
        windows = self.window_sizes if window_size is None else windows_per_stage(window_size, stages, axes)
        self._resize_stem(img_size, patch_size)
        if window_ratio is not None:
            window = tuple(max(side // window_ratio, 1) for side in self.patch_embed.grid_size)
            windows = windows_per_stage(window, stages, axes)
        if windows != self.window_sizes:
            self.window_sizes = windows
            update_model_args(self, window_size=windows)
            for stage, window in zip(self._stages(), windows, strict=True):
                stage.set_window_size(window)

    def _stages(self) -> list[Stage]:
        """The stages, also where a trainer has wrapped them."""
        return [module for module in self.modules() if isinstance(module, Stage)]

    def _record_sizes(self) -> None:
        super()._record_sizes()
        for stage in self._stages():
            stage.record_window()


def windows_per_stage(window_size: Any, stages: int, axes: int = 2) -> list[tuple[int, ...]]:
    """As in timm, a number for each axis is always one window, never one for each stage."""
    if not isinstance(window_size, Sequence) or (len(window_size) == axes and isinstance(window_size[0], int)):
        window_size = [window_size] * stages
    if len(window_size) != stages:
        raise ValueError(f"window_size must be one size, or one for each of the {stages} stages, not {window_size}.")
    return [as_window(window, axes) for window in window_size]


@leaf
def _valid_places(x: Tensor, grid_sizes: Tensor | None) -> Tensor | None:
    return None if grid_sizes is None else inside(list(x.shape[1:-1]), grid_sizes)
