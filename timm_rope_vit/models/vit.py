"""A Vision Transformer for images of any size, with position in its attention."""

from functools import partial
from typing import Any

import torch
from timm.layers import (
    AttentionPoolLatent,
    LayerNorm,
    PatchDropoutWithIndices,
    RmsNorm,
    SwiGLUPacked,
    calculate_drop_path_rates,
    get_act_layer,
    get_device_dtype,
    trunc_normal_,
)
from timm.models.vision_transformer import global_pool_nlc
from torch import Tensor, nn

from .._timm_private import checkpoint, feature_take_indices, update_model_args
from ..layers.attention import Attention
from ..layers.checks import check_choice
from ..layers.encodings import Position
from ..layers.mlp import Mlp
from ..layers.patch_embed import PatchEmbed
from .backbone import Backbone, BlockBase

_NORMS = {"layernorm": LayerNorm, "rmsnorm": RmsNorm}


class Block(BlockBase):
    def forward(self, x: Tensor, grid: tuple[int, int], keep_indices: Tensor | None = None) -> Tensor:
        return self._finish(x, self.attn(self.norm1(x), grid, None, keep_indices))


class VisionTransformer(Backbone):
    """ViT with RoPE, a relative bias and an absolute embedding, in any combination.

    Arguments that timm's `VisionTransformer` also has mean the same here, and all are JSON values.

    Args:
        img_size: Sizes the learned tables and sets the training grid. It constrains no input.
        rope: `"axial"`, `"mixed"`, `"none"` or a registered name.
        rope_theta: Base of the frequencies.
        rope_axes: `"xy"` or `"yx"`: the axis that takes the first half of the channel pairs.
        rope_coords: `"index"`, `"rescaled"` or `"centered"`; see `AxialRope`.
        rel_bias: `"table"`, `"none"` or a registered name.
        abs_pos: Add a learned absolute embedding to the patches.
        init_values: Starting layer scale; 0 or None builds none.
        swiglu_mlp: Gate the MLP with SiLU; `mlp_ratio` is its width after the gate.
        dynamic_img_pad: Complete the last patches with zeros. False drops them instead.
        norm_layer: `"layernorm"` or `"rmsnorm"`.
    """

    def __init__(
        self,
        *,
        img_size: int | tuple[int, int] = 224,
        patch_size: int | tuple[int, int] = 16,
        in_chans: int = 3,
        num_classes: int = 1000,
        global_pool: str = "token",
        embed_dim: int = 768,
        depth: int = 12,
        num_heads: int = 12,
        mlp_ratio: float = 4.0,
        rope: str = "none",
        rope_theta: float = 100.0,
        rope_axes: str = "xy",
        rope_coords: str = "index",
        rel_bias: str = "none",
        abs_pos: bool = False,
        qkv_bias: bool = True,
        qk_norm: bool = False,
        proj_bias: bool = True,
        scale_attn_norm: bool = False,
        scale_mlp_norm: bool = False,
        swiglu_mlp: bool = False,
        init_values: float | None = 1e-5,
        class_token: bool = True,
        reg_tokens: int = 0,
        pre_norm: bool = False,
        final_norm: bool = True,
        fc_norm: bool | None = None,
        pool_include_prefix: bool = False,
        dynamic_img_pad: bool = True,
        norm_layer: str = "layernorm",
        norm_eps: float = 1e-6,
        act_layer: str = "gelu",
        drop_rate: float = 0.0,
        pos_drop_rate: float = 0.0,
        patch_drop_rate: float = 0.0,
        proj_drop_rate: float = 0.0,
        attn_drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        dd: dict[str, Any] = {"device": device, "dtype": dtype}
        stem = PatchEmbed(img_size, patch_size, in_chans, embed_dim, bias=not pre_norm, pad=dynamic_img_pad, **dd)
        super().__init__(stem, abs_pos, num_classes, **dd)
        position = Position(rope, rope_theta, rope_axes, rope_coords, rel_bias)
        check_choice("norm_layer", norm_layer, _NORMS)
        norm: Any = partial(_NORMS[norm_layer], eps=norm_eps)
        act = get_act_layer(act_layer)
        self.num_features = self.head_hidden_size = embed_dim
        self.has_class_token = class_token
        self.num_reg_tokens = reg_tokens
        self.num_prefix_tokens = int(class_token) + reg_tokens
        self.pool_include_prefix = pool_include_prefix
        self.grad_checkpointing = False
        self._check_pool(global_pool)
        self.global_pool = global_pool

        grid = self.patch_embed.grid_size
        self.cls_token = nn.Parameter(torch.empty(1, 1, embed_dim, **dd)) if class_token else None
        self.reg_token = nn.Parameter(torch.empty(1, reg_tokens, embed_dim, **dd)) if reg_tokens else None
        self.pos_drop = nn.Dropout(pos_drop_rate)
        self.patch_drop = PatchDropoutWithIndices(patch_drop_rate, num_prefix_tokens=0) if patch_drop_rate else None
        self.norm_pre = norm(embed_dim, **dd) if pre_norm else nn.Identity()

        def block(drop_path: float) -> Block:
            attn = Attention(
                embed_dim,
                num_heads,
                qkv_bias=qkv_bias,
                qk_norm=qk_norm,
                scale_norm=scale_attn_norm,
                proj_bias=proj_bias,
                attn_drop=attn_drop_rate,
                proj_drop=proj_drop_rate,
                num_prefix_tokens=self.num_prefix_tokens,
                norm_layer=norm,
                **position.build(embed_dim, num_heads, grid, self.num_prefix_tokens, **dd),
                **dd,
            )
            hidden = int(embed_dim * mlp_ratio)
            shared = {"norm_layer": norm if scale_mlp_norm else None, "bias": proj_bias, "drop": proj_drop_rate, **dd}
            mlp = (
                SwiGLUPacked(embed_dim, 2 * hidden, **shared)
                if swiglu_mlp
                else Mlp(embed_dim, hidden, act_layer=act, **shared)
            )
            return Block(embed_dim, attn, mlp, norm, init_values, drop_path, **dd)

        drop_paths: Any = calculate_drop_path_rates(drop_path_rate, depth)
        self.blocks = nn.ModuleList(map(block, drop_paths))
        self.feature_info = [
            {"module": f"blocks.{i}", "num_chs": embed_dim, "reduction": max(self.patch_embed.patch_size)}
            for i in range(depth)
        ]

        norm_after_pool = global_pool in ("avg", "avgmax", "max") if fc_norm is None else fc_norm
        self.norm = norm(embed_dim, **dd) if final_norm and not norm_after_pool else nn.Identity()
        self.attn_pool = None
        if global_pool == "map":
            self.attn_pool = AttentionPoolLatent(
                embed_dim, num_heads=num_heads, mlp_ratio=mlp_ratio, norm_layer=norm, act_layer=act, **dd
            )
        self.fc_norm = norm(embed_dim, **dd) if final_norm and norm_after_pool else nn.Identity()
        self.head_drop = nn.Dropout(drop_rate)
        self.head = nn.Linear(embed_dim, num_classes, **dd) if num_classes > 0 else nn.Identity()
        self.init_weights(needs_reset=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))

    def forward_features(self, x: Tensor, keep_indices: Tensor | None = None) -> Tensor:
        """Images -> (batch, prefix tokens + patches, embed_dim).

        Args:
            x: (batch, channels, height, width).
            keep_indices: (batch, kept) row-major indices of the patches to run on, in any order.
                Each keeps its position. This replaces patch dropout.
        """
        x, grid, keep_indices = self._embed(x, keep_indices, True)
        for block in self.blocks:
            if self.grad_checkpointing and not torch.jit.is_scripting():
                x = checkpoint(block, x, grid, keep_indices)
            else:
                x = block(x, grid, keep_indices)
        return self.norm(x)

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        if self.attn_pool is not None:
            x = self.attn_pool(x if self.pool_include_prefix else x[:, self.num_prefix_tokens :])
        else:
            x = global_pool_nlc(x, self.global_pool, self.num_prefix_tokens, self.pool_include_prefix)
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
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """The outputs of chosen blocks, as in timm. `"NCHW"` maps need every patch, so they skip patch dropout."""
        if output_fmt not in ("NCHW", "NLC"):
            raise ValueError(f"output_fmt must be NCHW or NLC, not {output_fmt}.")
        take, last = feature_take_indices(len(self.blocks), indices)
        x, grid, keep_indices = self._embed(x, None, output_fmt == "NLC")
        taken: list[Tensor] = []
        for i, block in enumerate(self.blocks):
            if i <= last or not stop_early:
                if self.grad_checkpointing and not torch.jit.is_scripting():
                    x = checkpoint(block, x, grid, keep_indices)
                else:
                    x = block(x, grid, keep_indices)
                if i in take:
                    taken.append(self.norm(x) if norm else x)

        features = [y[:, self.num_prefix_tokens :] for y in taken]
        if output_fmt == "NCHW":
            features = [y.transpose(1, 2).unflatten(2, grid).contiguous() for y in features]
        if not torch.jit.is_scripting():
            if return_prefix_tokens and self.num_prefix_tokens:
                prefixes = [y[:, : self.num_prefix_tokens] for y in taken]
                features = list(zip(features, prefixes, strict=True))  # type: ignore[arg-type]
        if intermediates_only:
            return features
        return self.norm(x), features

    def _embed(self, x: Tensor, keep: Tensor | None, may_drop: bool) -> tuple[Tensor, tuple[int, int], Tensor | None]:
        """The first block's input, the grid of patches, and which of them are present."""
        x = self._patches(x)
        grid = (x.shape[1], x.shape[2])
        x = x.flatten(1, 2)
        if keep is not None:
            if keep.ndim != 2 or keep.shape[0] != x.shape[0] or keep.dtype != torch.long:
                raise ValueError("keep_indices must be int64 patch indices of shape (batch, kept), not a mask.")
            x = x.gather(1, keep[:, :, None].expand(-1, -1, x.shape[2]))
        elif self.patch_drop is not None:
            if may_drop:
                x, keep = self.patch_drop(x)
        if self.reg_token is not None:
            x = torch.cat((self.reg_token.expand(x.shape[0], -1, -1), x), dim=1)
        if self.cls_token is not None:
            x = torch.cat((self.cls_token.expand(x.shape[0], -1, -1), x), dim=1)
        return self.norm_pre(self.pos_drop(x)), grid, keep

    def init_weights(self, needs_reset: bool = True) -> None:
        super().init_weights(needs_reset)
        for token in (self.cls_token, self.reg_token):
            if token is not None:
                trunc_normal_(token, std=0.02)
        if self.attn_pool is not None:
            self.attn_pool.init_weights()

    @torch.jit.ignore
    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        return {
            "stem": r"^(?:cls_token|reg_token|pos_embed|patch_embed|norm_pre)",
            "blocks": [(r"^blocks\.(\d+)", None), (r"^norm", (99999,))],
        }

    @torch.jit.ignore
    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.grad_checkpointing = enable

    @torch.jit.ignore
    def get_classifier(self) -> nn.Module:
        return self.head

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        if global_pool is not None:
            self._check_pool(global_pool)
            if global_pool != "map":
                self.attn_pool = None
            elif self.attn_pool is None:
                raise ValueError('Attention pooling has weights of its own; create the model with global_pool="map".')
            self.global_pool = global_pool
            update_model_args(self, fc_norm=not isinstance(self.fc_norm, nn.Identity))  # the norm stays where it is
        dd = get_device_dtype(self)
        self.num_classes = num_classes
        self.head = nn.Linear(self.embed_dim, num_classes, **dd) if num_classes > 0 else nn.Identity()
        self.head.train(self.training)

    def prune_intermediate_layers(
        self, indices: int | list[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        """Drop what the chosen blocks' outputs do not need, and return their indices."""
        take, last = feature_take_indices(len(self.blocks), indices)
        self.blocks = self.blocks[: last + 1]
        if prune_norm:
            self.norm = nn.Identity().train(self.training)
        if prune_head:
            self.fc_norm = nn.Identity().train(self.training)
            self.reset_classifier(0, "")
        has_norm = not (isinstance(self.norm, nn.Identity) and isinstance(self.fc_norm, nn.Identity))
        update_model_args(self, depth=last + 1, final_norm=has_norm)
        return take

    def set_input_size(
        self, img_size: int | tuple[int, int] | None = None, patch_size: int | tuple[int, int] | None = None
    ) -> None:
        """Store the embedding and the tables at another size. The training grid of RoPE stays."""
        self._resize_stem(img_size, patch_size)
        for info in self.feature_info:
            info["reduction"] = max(self.patch_embed.patch_size)
        for module in self.blocks.modules():
            if callable(resize := getattr(module, "set_grid", None)):
                resize(self.patch_embed.grid_size)

    def _check_pool(self, global_pool: str) -> None:
        check_choice("global_pool", global_pool, ("token", "avg", "avgmax", "max", "map", ""))
        if global_pool == "token" and not self.has_class_token:
            raise ValueError('global_pool="token" needs class_token=True; without one, use "avg".')
