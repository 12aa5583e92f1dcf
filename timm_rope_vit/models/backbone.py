"""What the ViT and the Swin share: the stem, the making of a block, and timm's housekeeping."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from timm.layers import LayerNorm, LayerScale, Mlp, RmsNorm, SwiGLUPacked, get_act_layer, trunc_normal_
from torch import Tensor, nn

from ..layers.attention import Attention, head_width
from ..layers.augmentation import CoordAugmentation
from ..layers.block import Block
from ..layers.checks import check_choice
from ..layers.patch_embed import PatchEmbed, checked_sizes, patch_counts
from ..layers.registry import EncodingSpec, build_encoding
from ..layers.saved_sizes import State, saved_size, size_buffer
from ..layout.grid import zero_outside
from ..ops.resample import resample_embedding
from ..system.timm_private import update_model_args, update_model_input_size
from .arguments import COORD_AUGMENTATIONS, Arguments, Size, VitArguments
from .limits import check_learned_grid
from .timm_api import TimmModel

WindowMode = Literal["global", "overlapping", "padded", "shifted"]  # "shifted" is Swin's, in every second block

_NORMS = {"layernorm": LayerNorm, "rmsnorm": RmsNorm}


class BlockInfo(NamedTuple):
    """What one block works on, for an input of some size."""

    name: str  # as in `named_modules`
    block: Block
    stride: tuple[int, ...]  # pixels per token, along each axis
    grid: tuple[int, ...]  # the tokens of its map
    window_mode: WindowMode
    window: tuple[int, ...] | None  # in tokens; None for global attention

    @property
    def encoding_grid(self) -> tuple[int, ...]:
        """The grid that its encodings are asked about. Windows that do not overlap have coordinates of their own."""
        return self.grid if self.window is None or self.window_mode == "overlapping" else self.window


class Backbone(TimmModel):
    """The part of timm's model API that does not depend on the architecture."""

    family: ClassVar[Literal["vit", "swin"]]  # for naming a model, and for matching it with another library's

    def __init_subclass__(cls, arguments: type[Arguments] | None = None) -> None:
        if arguments:  # `help` and `inspect.signature` show these in place of **kwargs
            cls.__init__.__signature__ = inspect.signature(arguments.__init__)  # type: ignore[attr-defined]

    def __init__(self, args: Arguments, patch_embed: PatchEmbed) -> None:
        super().__init__()
        self.in_chans = args.in_chans
        self.embed_dim = args.embed_dim
        self.num_classes = args.num_classes
        self.global_pool = args.global_pool
        self.dynamic_img_size = True
        self.feature_info: list[dict[str, Any]] = []
        self.patch_embed = patch_embed
        ranges = [getattr(args, name) for name in COORD_AUGMENTATIONS]
        self.coord_augmentation = CoordAugmentation(patch_embed.num_axes, *ranges) if any(ranges) else None
        if args.abs_pos or (args.rel_bias == "table" and isinstance(args, VitArguments)):
            check_learned_grid(patch_embed.grid_size)
        shape = (1, patch_embed.num_patches, args.embed_dim)
        self.pos_embed = nn.Parameter(torch.empty(shape, **args.dd)) if args.abs_pos else None
        self.pos_embed_antialias, self.keeps_scale = args.pos_embed_antialias, args.coords == "index"
        # Saved because the embedding's length does not show its height and width.
        self.register_buffer("pos_embed_grid", None)
        self.register_load_state_dict_pre_hook(_fit_embedding)

    def describe_blocks(self, image_size: Sequence[int] | None = None) -> list[BlockInfo]:
        """Every block in the order in which it runs, for an input with these sides, or else for `img_size`."""
        raise NotImplementedError

    def stage_windows(self) -> list[tuple[int, ...]]:
        """The window at each stride that has one."""
        return list({info.stride: info.window for info in self.describe_blocks() if info.window}.values())

    def as_feature_map(self, features: Tensor, image_size: Sequence[int]) -> Tensor:
        """What `forward_features` gave for an input with these sides, as (batch, *grid, channels)."""
        raise NotImplementedError

    def _patches(self, x: Tensor, image_sizes: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Images -> (batch, *grid, embed_dim) with any absolute embedding, and each image's own grid if they differ."""
        patch_size, pad = list(self.patch_embed.patch_size), self.patch_embed.pad
        sizes = checked_sizes(image_sizes, x, patch_size, pad)
        grid_sizes = patch_counts(sizes, patch_size, pad)
        x = self.patch_embed(zero_outside(x, sizes, 1))
        if self.pos_embed is not None:
            grid = self._grid(x)
            x = x + self._embedding(self.pos_embed, grid, grid_sizes).unflatten(1, grid)
        return x, grid_sizes

    def _grid(self, x: Tensor) -> list[int]:
        return [x.shape[1 + axis] for axis in range(self.patch_embed.num_axes)]

    def _embedding(self, stored: Tensor, grid: list[int], grid_sizes: Tensor | None) -> Tensor:
        return self._resampled(stored, list(self.patch_embed.grid_size), grid, grid_sizes)

    def _resampled(self, embedding: Tensor, stored: list[int], grid: list[int], grid_sizes: Tensor | None) -> Tensor:
        return resample_embedding(embedding, stored, grid, self.pos_embed_antialias, grid_sizes, self.keeps_scale)

    def _stride(self) -> int:
        """Pixels per patch, as `feature_info` counts them."""
        return max(self.patch_embed.patch_size[-2:])

    def init_weights(self, needs_reset: bool = True) -> None:
        """Initialise every parameter and buffer, as after `to_empty`. Modules that are new need no reset."""
        blocks = blocks_in(self)
        users = dict.fromkeys(module for block in blocks for module in block.users_modules())  # an ordered set
        ours = [module for module in self.modules() if module not in users]
        for module in (*ours, *users):
            if isinstance(module, nn.Linear) and module not in users:
                trunc_normal_(module.weight, std=0.02)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
            elif needs_reset and callable(reset := getattr(module, "reset_parameters", None)):
                reset()
        for block in blocks:
            block.start_as_identity()
        for embedding in self.parameters(recurse=False):  # the absolute one, and prefix tokens
            trunc_normal_(embedding, std=0.02)
        self._record_sizes()

    @torch.jit.ignore
    def no_weight_decay(self) -> set[str]:
        return position_parameter_names(self)

    @torch.jit.ignore
    def set_grad_checkpointing(self, enable: bool = True) -> None:
        for module in self.modules():
            if "grad_checkpointing" in vars(module):
                module.grad_checkpointing = enable  # type: ignore[assignment]

    def _resize_stem(self, img_size: Size | None, patch_size: Size | None) -> None:
        """Resize the stem and record it, so that a saved `config.json` rebuilds this model."""
        before, stride = self.patch_embed.grid_size, self._stride()
        self.patch_embed.set_input_size(img_size, patch_size)
        grid = self.patch_embed.grid_size
        if self.pos_embed is not None and grid != before:
            resampled = self._resampled(self.pos_embed.detach(), list(before), list(grid), None)
            self.pos_embed = nn.Parameter(resampled.contiguous(), self.pos_embed.requires_grad)
            self._record_sizes()
        for info in self.feature_info:
            info["reduction"] = info["reduction"] // stride * self._stride()
        if self.patch_embed.num_axes == 2:
            update_model_input_size(self, self.patch_embed.img_size, patch_size=patch_size)
        else:  # timm's own record of a size holds two sides
            update_model_args(self, img_size=self.patch_embed.img_size, patch_size=self.patch_embed.patch_size)
        if img_size is not None:
            adopt_input_size(self, self.patch_embed.img_size)

    def _record_sizes(self) -> None:
        """Write the buffers that tell a checkpoint's reader the sizes of this model."""
        if self.pos_embed is not None:
            self.pos_embed_grid = size_buffer(self.patch_embed.grid_size, self.pos_embed.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Backbone":
        super()._apply(fn, recurse)
        self._record_sizes()  # a cast to 16 bits would round them
        return self


def blocks_in(module: nn.Module) -> list[Block]:
    """In the order in which they run, also where a trainer has wrapped them."""
    return [child for child in module.modules() if isinstance(child, Block)]


def _fit_embedding(backbone: Backbone, state: State, prefix: str, *_: object) -> None:
    """A `load_state_dict` pre-hook, which resamples the absolute embedding to the model's grid."""
    saved = state.get(prefix + "pos_embed_grid")
    if saved is None or saved.is_meta or prefix + "pos_embed" not in state:
        return
    grid = list(backbone.patch_embed.grid_size)
    stored = list(saved_size(saved, grid))
    if len(stored) != len(grid):
        raise ValueError(f"These weights are for {len(stored)} axes, not {len(grid)}. Check patch_size.")
    state[prefix + "pos_embed"] = backbone._resampled(state[prefix + "pos_embed"], stored, grid, None).contiguous()
    state[prefix + "pos_embed_grid"] = size_buffer(grid, saved.device)


def norm_layer(args: Arguments) -> Callable[..., nn.Module]:
    check_choice("norm_layer", args.norm_layer, _NORMS)
    return partial(_NORMS[args.norm_layer], eps=args.norm_eps)


def build_block(
    args: Arguments,
    dim: int,
    heads: int,
    grid: tuple[int, ...],
    drop_path: float,
    num_prefix: int = 0,
    pretrained_grid: tuple[int, ...] | None = None,
) -> Block:
    """A block with encodings of its own, whose training grid is `grid`."""
    norm, dd = norm_layer(args), args.dd
    options = {field.name: getattr(args, field.name) for field in fields(EncodingSpec) if hasattr(args, field.name)}
    options |= {"num_heads": heads, "head_dim": head_width(dim, heads), "num_prefix_tokens": num_prefix}
    spec = EncodingSpec(grid=grid, pretrained_grid=pretrained_grid, **options)
    is_swinv2 = args.cosine_attn and args.rope == "none" and not isinstance(args, VitArguments)
    attn = Attention(
        dim,
        heads,
        qkv_bias=args.qkv_bias,
        qk_norm=args.qk_norm,
        cosine=args.cosine_attn,
        learns_key_bias=not is_swinv2,
        scale_norm=args.scale_attn_norm,
        proj_bias=args.proj_bias,
        attn_drop=args.attn_drop_rate,
        proj_drop=args.proj_drop_rate,
        num_prefix_tokens=num_prefix,
        rope=build_encoding("rope", args.rope, spec),
        rel_bias=build_encoding("rel_bias", args.rel_bias, spec),
        norm_layer=norm,
        **dd,
    )
    hidden = int(dim * args.mlp_ratio)
    mlp_options: dict[str, Any] = {"bias": args.proj_bias, "drop": args.proj_drop_rate, **dd}
    mlp_options["norm_layer"] = norm if args.scale_mlp_norm else None
    if args.swiglu_mlp:
        mlp: nn.Module = SwiGLUPacked(dim, 2 * hidden, **mlp_options)
    else:
        mlp = Mlp(dim, hidden, act_layer=get_act_layer(args.act_layer), **mlp_options)
    scale = partial(LayerScale, dim, args.init_values, **dd) if args.init_values else nn.Identity
    return Block(attn, mlp, partial(norm, dim, **dd), scale, drop_path, args.post_norm)


def position_parameter_names(model: nn.Module) -> set[str]:
    """Frequencies, tables, embeddings and prefix tokens: decay would pull them all towards no position."""
    owners = {"rope", "rel_bias", "cosine", "pos_embed", "cls_token", "reg_token"}
    return {name for name, _ in model.named_parameters() if owners.intersection(name.split("."))}


def adopt_input_size(model: nn.Module, img_size: tuple[int, ...]) -> None:
    """Make timm's data pipeline follow `img_size`, as it does unasked only for fixed-size models."""
    cfg = getattr(model, "pretrained_cfg", None)
    if cfg is not None and tuple(cfg["input_size"][1:]) != img_size[-2:]:
        cfg.update(input_size=(cfg["input_size"][0], *img_size[-2:]), pool_size=None)
        cfg.pop("test_input_size", None)
