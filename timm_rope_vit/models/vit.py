"""A Vision Transformer for images of any size, with position in its attention."""

from collections.abc import Sequence
from typing import Any

import torch
from timm.layers import AttentionPoolLatent, LayerNorm2d, calculate_drop_path_rates, get_act_layer, get_device_dtype
from timm.layers.patch_dropout import PatchDropoutWithIndices, patch_dropout_forward
from timm.models.vision_transformer import global_pool_nlc
from torch import Tensor, nn

from ..layers.attention import Attention
from ..layers.checks import Device, FactoryKwargs, as_window, check_choice
from ..layers.patch_embed import PatchEmbed
from ..layout.grid import inside, zero_outside
from ..layout.layout import Layout, grid_layout, listed_layout
from ..layout.offsets import with_table_index
from ..layout.tiles import in_overlapping_windows
from ..layout.windows import in_padded_windows
from ..system.modes import leaf
from ..system.timm_private import checkpoint, feature_take_indices, update_model_args
from .arguments import Size, VitArguments
from .backbone import Backbone, BlockInfo, WindowMode, blocks_in, build_block, norm_layer
from .naflex import read_naflex
from .pooling import fill_with_mean, log_mean_exp, pooling_mask

_drop_patches = leaf(patch_dropout_forward)


class PatchDropout(PatchDropoutWithIndices):
    """timm's, in a form that FX can trace."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        return _drop_patches(x, self.prob, 0, self.ordered, self.training)


class VisionTransformer(Backbone, arguments=VitArguments):
    """ViT with RoPE, a relative bias and an absolute embedding, in any combination.

    Its input is a batch of images, or a dict from timm's NaFlex loader.
    """

    family = "vit"
    __jit_unused_properties__ = ["embeds"]  # noqa: RUF012

    def __init__(self, **kwargs: Any) -> None:
        args = VitArguments(**kwargs)
        dim, norm, dd = args.embed_dim, norm_layer(args), args.dd
        pad, bias = args.dynamic_img_pad, not args.pre_norm
        stem = PatchEmbed(args.img_size, args.patch_size, args.in_chans, dim, nn.Identity(), pad, bias, **dd)
        super().__init__(args, stem)
        self.num_features = args.neck_chans or dim
        self.has_class_token = args.class_token
        self.num_reg_tokens = args.reg_tokens
        self.num_prefix_tokens = int(args.class_token) + args.reg_tokens
        self.pool_include_prefix = args.pool_include_prefix
        self.lse_scale = float(args.lse_scale)
        self.grad_checkpointing = False
        self.window_size = as_window(args.window_size, self.patch_embed.num_axes) if args.window_size else None
        self.pads_windows = args.window_mode == "padded"
        self.is_windowed = args.windowed_blocks()

        self.cls_token = nn.Parameter(torch.empty(1, 1, dim, **dd)) if args.class_token else None
        self.reg_token = nn.Parameter(torch.empty(1, args.reg_tokens, dim, **dd)) if args.reg_tokens else None
        self.pos_drop = nn.Dropout(args.pos_drop_rate)
        self.patch_drop = PatchDropout(args.patch_drop_rate, 0) if args.patch_drop_rate else None
        self.norm_pre = norm(dim, **dd) if args.pre_norm else nn.Identity()

        drop_paths: Any = calculate_drop_path_rates(args.drop_path_rate, args.depth)
        self.blocks = nn.ModuleList(
            build_block(args, dim, args.num_heads, self._grid_of(i), rate, self.num_prefix_tokens)
            for i, rate in enumerate(drop_paths)
        )
        self.has_table = any(module.has_table() for module in self.modules() if isinstance(module, Attention))
        stride = self._stride()
        self.feature_info = [{"module": f"blocks.{i}", "num_chs": dim, "reduction": stride} for i in range(args.depth)]

        self.norm = norm(dim, **dd) if args.final_norm and not args.norms_after_pool else nn.Identity()
        self.neck = _neck(dim, args.neck_chans, **dd) if args.neck_chans else None
        self._build_head(args)
        self.init_weights(needs_reset=False)

    def _build_head(self, args: VitArguments) -> None:
        norm, dd = norm_layer(args), args.dd
        self.head_hidden_size = self._pooled_width(args.global_pool)
        self.attn_pool = None
        if args.global_pool == "map":
            act = get_act_layer(args.act_layer)
            self.attn_pool = AttentionPoolLatent(
                self.num_features,
                num_heads=args.num_heads,
                mlp_ratio=args.mlp_ratio,
                norm_layer=norm,  # type: ignore[arg-type]
                act_layer=act,
                **dd,
            )
        self.fc_norm = norm(self.head_hidden_size, **dd) if args.final_norm and args.norms_after_pool else nn.Identity()
        self.head_drop = nn.Dropout(args.drop_rate)
        self.head = nn.Linear(self.head_hidden_size, args.num_classes, **dd) if args.num_classes > 0 else nn.Identity()

    def forward(self, x: Tensor, attn_mask: Tensor | None = None, image_sizes: Tensor | None = None) -> Tensor:
        if image_sizes is None and isinstance(x, Tensor):
            return self.forward_head(self.forward_features(x, attn_mask=attn_mask))
        x, layout, _ = self._encode(x, image_sizes, attn_mask)
        patch_valid = layout.valid_patches() if self.neck is None else _valid_places(layout)
        return self.forward_head(self._finish(x, layout), patch_valid=patch_valid)

    def forward_features(
        self,
        x: Tensor,
        keep_indices: Tensor | None = None,
        attn_mask: Tensor | None = None,
        image_sizes: Tensor | None = None,
    ) -> Tensor:
        """(batch, channels, height, width) -> (batch, prefix tokens + patches, embed_dim), or a neck's map.

        `keep_indices` and `attn_mask` are those of `Attention`, and the first replaces patch dropout.
        `image_sizes`, (batch, axes), are the sizes in pixels of images that were padded at the end of each axis.
        """
        x, layout, _ = self._encode(x, image_sizes, attn_mask, keep_indices)
        return self._finish(x, layout)

    def _encode(
        self,
        x: Tensor,
        image_sizes: Tensor | None,
        mask: Tensor | None,
        keep: Tensor | None = None,
        may_drop: bool = True,
        take: list[int] | None = None,
        stop_early: bool = False,
    ) -> tuple[Tensor, Layout, list[Tensor]]:
        """Images -> the last block's output, its layout, and the output of each block in `take`."""
        x, layout = self._embed(x, image_sizes, keep, mask, may_drop)
        if self.reg_token is not None:
            x = torch.cat((self.reg_token.expand(x.shape[0], -1, -1), x), dim=1)
        if self.cls_token is not None:
            x = torch.cat((self.cls_token.expand(x.shape[0], -1, -1), x), dim=1)
        x = self.norm_pre(self.pos_drop(x.contiguous()))

        windowed = self._in_windows(layout, x)
        if self.has_table and not all(self.is_windowed):
            layout = with_table_index(layout)
        if self.has_table and any(self.is_windowed):
            windowed = with_table_index(windowed)
        if self.coord_augmentation is not None:
            warp = self.coord_augmentation(x)
            layout, windowed = layout.warped(warp), windowed.warped(warp)

        taken: list[Tensor] = []
        for i, block in enumerate(self.blocks):
            if take is None or not stop_early or i <= max(take):
                block_layout = windowed if self.is_windowed[i] else layout
                if self.grad_checkpointing and not torch.jit.is_scripting():
                    x = checkpoint(block, x, block_layout)
                else:
                    x = block(x, block_layout)
                if take is not None and i in take:
                    taken.append(x)
        return x, layout, taken

    def _embed(
        self, x: Tensor, image_sizes: Tensor | None, keep: Tensor | None, mask: Tensor | None, may_drop: bool
    ) -> tuple[Tensor, Layout]:
        """The patches' tokens, and where they are."""
        if not torch.jit.is_scripting():
            if isinstance(x, dict):
                if image_sizes is not None:
                    raise ValueError("A NaFlex batch holds its images' sizes. Leave out image_sizes.")
                return self._embed_listed(x, keep, mask, may_drop)
        x, grid_sizes = self._patches(x, image_sizes)
        grid = self._grid(x)
        x = x.flatten(1, self.patch_embed.num_axes)
        keep = self._kept(x, keep, may_drop)
        layout = grid_layout(x, grid, self.num_prefix_tokens, mask, keep, grid_sizes)
        return layout.take_patches(x), layout

    def _embed_listed(
        self, batch: dict[str, Any], keep: Tensor | None, mask: Tensor | None, may_drop: bool
    ) -> tuple[Tensor, Layout]:
        column, coords, valid = read_naflex(batch, self.patch_embed.patch_size, self.patch_embed.channels())
        x = self.patch_embed(column).flatten(1, -2)
        keep = self._kept(x, keep, may_drop)
        layout = listed_layout(x, coords, valid, self.num_prefix_tokens, mask, keep)
        x = x if keep is None else x.take_along_dim(keep.long()[:, :, None], dim=1)
        if self.pos_embed is not None:
            x = x + layout.take_patches(self._embedding(self.pos_embed, layout.grid, layout.grid_sizes))
        return x, layout

    def _kept(self, x: Tensor, keep: Tensor | None, may_drop: bool) -> Tensor | None:
        if self.patch_drop is not None:
            if may_drop and keep is None:
                keep = self.patch_drop(x)[1]
        return keep if self.neck is None else _refused_by_a_neck(keep)

    def _in_windows(self, layout: Layout, x: Tensor) -> Layout:
        if self.window_size is None:
            return layout
        if self.pads_windows:
            return in_padded_windows(layout, list(self.window_size), x)
        return in_overlapping_windows(layout, list(self.window_size), x)

    def _finish(self, x: Tensor, layout: Layout) -> Tensor:
        if self.neck is None:
            return layout.zero_padding(self.norm(x))
        x = as_map(self.norm(x), layout)
        if layout.grid_sizes is None:
            return self.neck(x)
        for layer in self.neck:  # a convolution must find zeros around each image
            x = zero_outside(layer(x), layout.grid_sizes, 1)
        return x

    def forward_head(self, x: Tensor, pre_logits: bool = False, patch_valid: Tensor | None = None) -> Tensor:
        """`patch_valid`, (batch, patches), is false on the padding, which is then not pooled."""
        if self.neck is not None:
            x = x.flatten(2).transpose(1, 2)
        if self.global_pool == "lse" and self.num_classes > 0 and not pre_logits:
            scores = self.head(self.head_drop(self.fc_norm(x[:, self.num_prefix_tokens :])))
            return self.lse_scale * log_mean_exp(scores, patch_valid)
        if patch_valid is not None and self.global_pool not in ("token", ""):
            x = fill_with_mean(x, patch_valid, self.num_prefix_tokens, self.pool_include_prefix)
        if self.attn_pool is not None:
            num_prefix = self.num_prefix_tokens if self.pool_include_prefix else 0
            x = x[:, self.num_prefix_tokens - num_prefix :]
            x = self.attn_pool(x, pooling_mask(x, patch_valid, num_prefix))
        elif self.global_pool == "token_avg":  # as DINOv2's classifiers pool
            x = torch.cat((x[:, 0], global_pool_nlc(x, "avg", self.num_prefix_tokens, self.pool_include_prefix)), dim=1)
        else:
            pool = "avg" if self.global_pool == "lse" else self.global_pool
            x = global_pool_nlc(x, pool, self.num_prefix_tokens, self.pool_include_prefix)
        x = self.head_drop(self.fc_norm(x))
        return x if pre_logits else self.head(x)

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | list[int] | None = None,
        return_prefix_tokens: bool = False,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
        attn_mask: Tensor | None = None,
        image_sizes: Tensor | None = None,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """The outputs of chosen blocks, as in timm. `"NCHW"` maps need every patch, so they skip patch dropout."""
        if output_fmt not in ("NCHW", "NLC"):
            raise ValueError(f"output_fmt must be NCHW or NLC, not {output_fmt}.")
        take, _ = feature_take_indices(len(self.blocks), indices)
        may_drop = output_fmt == "NLC"
        x, layout, taken = self._encode(x, image_sizes, attn_mask, may_drop=may_drop, take=take, stop_early=stop_early)
        if norm:
            taken = [self.norm(y) for y in taken]
        taken = [layout.zero_padding(y) for y in taken]

        features = [y[:, self.num_prefix_tokens :] for y in taken]
        if output_fmt == "NCHW":
            features = [as_map(y, layout).contiguous() for y in features]
        if return_prefix_tokens and self.num_prefix_tokens > 0:
            features = _paired(features, [y[:, : self.num_prefix_tokens] for y in taken])
        if intermediates_only:
            return features
        return self._finish(x, layout), features

    def describe_blocks(self, image_size: Sequence[int] | None = None) -> list[BlockInfo]:
        stride = self.patch_embed.patch_size
        grid = self.patch_embed.dynamic_feat_size(image_size or self.patch_embed.img_size)
        infos = []
        for i, block in enumerate(blocks_in(self)):
            info = BlockInfo(f"blocks.{i}", block, stride, grid, "global", None)
            if self.is_windowed[i]:
                mode: WindowMode = "padded" if self.pads_windows else "overlapping"
                info = info._replace(window_mode=mode, window=self.window_size)
            infos.append(info)
        return infos

    def as_feature_map(self, features: Tensor, image_size: Sequence[int]) -> Tensor:
        if self.neck is not None:
            return features.movedim(1, -1)
        return features[:, self.num_prefix_tokens :].unflatten(1, self.patch_embed.dynamic_feat_size(image_size))

    def init_weights(self, needs_reset: bool = True) -> None:
        super().init_weights(needs_reset)
        if self.attn_pool is not None:
            self.attn_pool.init_weights()

    @torch.jit.ignore
    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        return {
            "stem": r"^(?:cls_token|reg_token|pos_embed|patch_embed|norm_pre)",
            "blocks": [(r"^blocks\.(\d+)", None), (r"^norm", (99999,))],
        }

    @torch.jit.ignore
    def get_classifier(self) -> nn.Module:
        return self.head

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        if global_pool is not None:
            width = self._pooled_width(global_pool)
            if width != self.head_hidden_size and not isinstance(self.fc_norm, nn.Identity):
                raise ValueError(f"fc_norm has another width; create the model with global_pool={global_pool!r}.")
            if global_pool != "map":
                self.attn_pool = None
            elif self.attn_pool is None:
                raise ValueError('Attention pooling has weights of its own; create the model with global_pool="map".')
            self.global_pool, self.head_hidden_size = global_pool, width
            update_model_args(self, fc_norm=not isinstance(self.fc_norm, nn.Identity))  # the norm stays where it is
        dd = get_device_dtype(self)
        self.num_classes = num_classes
        self.head = nn.Linear(self.head_hidden_size, num_classes, **dd) if num_classes > 0 else nn.Identity()
        self.head.train(self.training)

    def prune_intermediate_layers(
        self, indices: int | list[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        """Drop what the chosen blocks' outputs do not need, and return their indices."""
        take, last = feature_take_indices(len(self.blocks), indices)
        self.blocks = self.blocks[: last + 1]
        if prune_norm:
            self.norm = nn.Identity().train(self.training)
        if prune_head and self.neck is not None:
            self.neck, self.num_features = None, self.embed_dim
            update_model_args(self, neck_chans=0)
        if prune_head:
            self.fc_norm = nn.Identity().train(self.training)
            self.reset_classifier(0, "")
        has_norm = not (isinstance(self.norm, nn.Identity) and isinstance(self.fc_norm, nn.Identity))
        update_model_args(self, depth=last + 1, final_norm=has_norm)
        if self.window_size is not None:
            update_model_args(self, global_attn_indexes=[i for i in range(last + 1) if not self.is_windowed[i]])
        return take

    def set_input_size(self, img_size: Size | None = None, patch_size: Size | None = None) -> None:
        """Store the embedding and the tables at another size. The training grid of RoPE stays."""
        self._resize_stem(img_size, patch_size)
        for i, block in enumerate(self.blocks):
            for module in block.modules():
                if callable(resize := getattr(module, "set_grid", None)):
                    resize(self._grid_of(i))

    def get_patch_size(self) -> tuple[int, ...]:
        """For timm's train.py, which cuts the patches of a NaFlex batch."""
        return self.patch_embed.patch_size

    @property
    def embeds(self) -> PatchEmbed:
        """The stem, under the name by which timm's validate.py finds the patch size."""
        return self.patch_embed

    def _grid_of(self, block: int) -> tuple[int, ...]:
        """The grid that a block's encodings are made for."""
        is_padded = self.pads_windows and self.is_windowed[block]
        return self.window_size if is_padded and self.window_size else self.patch_embed.grid_size

    def _pooled_width(self, global_pool: str) -> int:
        check_choice("global_pool", global_pool, ("token", "token_avg", "avg", "avgmax", "max", "map", "lse", ""))
        if global_pool.startswith("token") and not self.has_class_token:
            raise ValueError(f'global_pool={global_pool!r} needs class_token=True; without one, use "avg".')
        return self.num_features * (2 if global_pool == "token_avg" else 1)


def _neck(dim: int, channels: int, device: Device, dtype: torch.dtype | None) -> nn.Sequential:
    dd: FactoryKwargs = {"device": device, "dtype": dtype}
    return nn.Sequential(
        nn.Conv2d(dim, channels, 1, bias=False, **dd),
        LayerNorm2d(channels, **dd),
        nn.Conv2d(channels, channels, 3, padding=1, bias=False, **dd),
        LayerNorm2d(channels, **dd),
    )


@torch.jit.unused
def _paired(features: list[Tensor], prefixes: list[Tensor]) -> list[Tensor]:
    """As in timm, the annotation hides the pairs, for which TorchScript has no type."""
    return list(zip(features, prefixes, strict=True))  # type: ignore[arg-type]


@leaf
def as_map(patches: Tensor, layout: Layout) -> Tensor:
    return layout.onto_grid(patches).transpose(1, 2).unflatten(2, layout.grid)


@leaf
def _valid_places(layout: Layout) -> Tensor | None:
    grid_sizes = layout.grid_sizes
    return None if grid_sizes is None else inside(layout.grid, grid_sizes)


@leaf
def _refused_by_a_neck(keep: Tensor | None) -> Tensor | None:
    if keep is not None:
        raise ValueError("A neck needs every patch. Leave out keep_indices and patch_drop_rate.")
    return keep
