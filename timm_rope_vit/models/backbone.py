"""What the ViT and the Swin share: the residual block, the stem and timm's housekeeping."""

from collections.abc import Callable
from typing import Any

import torch
from timm.layers import DropPath, LayerScale, register_notrace_function, trunc_normal_
from torch import Tensor, nn

from .._timm_private import update_model_input_size
from ..layers.checks import saved_size
from ..layers.patch_embed import PatchEmbed
from ..ops.resample import resample_embedding

register_notrace_function(resample_embedding)


class BlockBase(nn.Module):
    """A pre-norm transformer block. Subclasses say how the attention is called."""

    def __init__(
        self,
        dim: int,
        attn: nn.Module,
        mlp: nn.Module,
        norm_layer: Callable[..., nn.Module],
        init_values: float | None,
        drop_path: float,
        **dd: Any,
    ) -> None:
        super().__init__()
        self.norm1 = norm_layer(dim, **dd)
        self.attn = attn
        self.ls1 = LayerScale(dim, init_values, **dd) if init_values else nn.Identity()
        self.drop_path1 = DropPath(drop_path) if drop_path > 0 else nn.Identity()
        self.norm2 = norm_layer(dim, **dd)
        self.mlp = mlp
        self.ls2 = LayerScale(dim, init_values, **dd) if init_values else nn.Identity()
        self.drop_path2 = DropPath(drop_path) if drop_path > 0 else nn.Identity()

    def _finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.drop_path1(self.ls1(attended))
        return x + self.drop_path2(self.ls2(self.mlp(self.norm2(x))))


class Backbone(nn.Module):
    """The part of timm's model API that does not depend on the architecture."""

    def __init__(self, patch_embed: PatchEmbed, abs_pos: bool, num_classes: int, **dd: Any) -> None:
        super().__init__()
        self.in_chans = patch_embed.proj.in_channels
        self.embed_dim = patch_embed.proj.out_channels
        self.num_classes = num_classes
        self.dynamic_img_size = True
        self.patch_embed = patch_embed
        shape = (1, patch_embed.num_patches, self.embed_dim)
        self.pos_embed = nn.Parameter(torch.empty(shape, **dd)) if abs_pos else None
        # Saved because the embedding's length does not show its height and width.
        self.register_buffer("pos_embed_grid", None)

    def _patches(self, x: Tensor) -> Tensor:
        """Images -> (batch, rows, columns, embed_dim), with the absolute embedding if there is one."""
        x = self.patch_embed(x)
        if self.pos_embed is not None:
            embedding = resample_embedding(self.pos_embed, self.patch_embed.grid_size, (x.shape[1], x.shape[2]))
            x = x + embedding.reshape(1, x.shape[1], x.shape[2], x.shape[3])
        return x

    def init_weights(self, needs_reset: bool = True) -> None:
        """Initialise every parameter and buffer, as is needed after `to_empty`.

        Args:
            needs_reset: False skips the modules that have just initialised themselves.
        """
        for module in self.modules():
            if isinstance(module, nn.Linear):
                trunc_normal_(module.weight, std=0.02)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
            elif needs_reset and callable(reset := getattr(module, "reset_parameters", None)):
                reset()
        if self.pos_embed is not None:
            trunc_normal_(self.pos_embed, std=0.02)
            self.pos_embed_grid = torch.tensor(self.patch_embed.grid_size, device=self.pos_embed.device)

    @torch.jit.ignore
    def no_weight_decay(self) -> set[str]:
        return position_parameter_names(self)

    def _resize_stem(self, img_size: int | tuple[int, int] | None, patch_size: int | tuple[int, int] | None) -> None:
        """Resize the stem and record it, so that a saved `config.json` rebuilds this model."""
        before = self.patch_embed.grid_size
        self.patch_embed.set_input_size(img_size, patch_size)
        grid = self.patch_embed.grid_size
        if self.pos_embed is not None and grid != before:
            resampled = resample_embedding(self.pos_embed.detach(), before, grid).contiguous()
            self.pos_embed = nn.Parameter(resampled, self.pos_embed.requires_grad)
            self.pos_embed_grid = torch.tensor(grid, device=resampled.device)
        update_model_input_size(self, self.patch_embed.img_size, patch_size=patch_size)
        if img_size is not None:
            adopt_input_size(self, self.patch_embed.img_size)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        saved = state_dict.get(prefix + "pos_embed_grid")
        if saved is not None and not saved.is_meta and prefix + "pos_embed" in state_dict:
            grid = self.patch_embed.grid_size
            resampled = resample_embedding(state_dict[prefix + "pos_embed"], saved_size(saved), grid)
            state_dict[prefix + "pos_embed"] = resampled.contiguous()
            state_dict[prefix + "pos_embed_grid"] = torch.tensor(grid, device=saved.device)
        super()._load_from_state_dict(state_dict, prefix, *args)


def position_parameter_names(model: nn.Module) -> set[str]:
    """Frequencies, tables, embeddings and prefix tokens: decay would pull them all towards no position."""
    owners = {"rope", "rel_bias", "pos_embed", "cls_token", "reg_token"}
    return {name for name, _ in model.named_parameters() if owners.intersection(name.split("."))}


def adopt_input_size(model: nn.Module, img_size: tuple[int, int]) -> None:
    """Make timm's data pipeline follow `img_size`, as it does unasked only for fixed-size models."""
    cfg = getattr(model, "pretrained_cfg", None)
    if cfg is not None and tuple(cfg["input_size"][1:]) != img_size:
        cfg.update(input_size=(cfg["input_size"][0], *img_size), pool_size=None)
        cfg.pop("test_input_size", None)
