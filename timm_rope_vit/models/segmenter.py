"""A ViT that labels every pixel."""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from ..system.modes import leaf
from ..system.timm_private import update_model_args
from .arguments import VitArguments
from .pixel_head import DilatedHead, UNetHead, resized_like
from .vit import VisionTransformer, as_map


class Segmenter(VisionTransformer):
    """Takes images as they are, and gives logits of (batch, classes, height, width).

    The backbone runs once for each of `scales`. The head sees the pixels at the finest, but never enlarged.
    """

    def _build_head(self, args: VitArguments) -> None:
        self.head_hidden_size = chans = args.pixel_head_chans
        self.scales = [float(scale) for scale in args.pixel_head_scales or [1]]
        self.pixel_scale = min(max(self.scales), 1.0)
        self.pixel_head: nn.Module
        if args.pixel_head_scales:
            self.pixel_head = UNetHead(args.in_chans, self.num_features, chans, len(self.scales), args.dd)
        else:
            self.pixel_head = DilatedHead(args.in_chans, self.num_features, chans, args.dd)
        self.head_stride = 4 if args.pixel_head_scales else 1  # its pixels must be a multiple of this
        self.attn_pool, self.fc_norm, self.head_drop = None, nn.Identity(), nn.Dropout(args.drop_rate)
        self.head = nn.Linear(chans, args.num_classes, **args.dd) if args.num_classes > 0 else nn.Identity()

    def cell(self) -> list[int]:
        """The sides, in an image's pixels, of the smallest part that is whole patches at every scale."""
        return _cell(list(self.patch_embed.patch_size), min(self.scales), int(self.head_stride / self.pixel_scale))

    def forward(self, x: Tensor, attn_mask: Tensor | None = None, image_sizes: Tensor | None = None) -> Tensor:
        padded = self.whole_cells(_plain_images(x, image_sizes))
        pixels = rescaled(padded, self.pixel_scale)
        logits = resized_like(self.decode(self.feature_maps(pixels, attn_mask), pixels), padded)
        return logits.narrow(2, 0, x.shape[2]).narrow(3, 0, x.shape[3])

    def whole_cells(self, images: Tensor) -> Tensor:
        tall, wide = self.cell()
        height, width = images.shape[2], images.shape[3]
        rows, columns = (height + tall - 1) // tall, (width + wide - 1) // wide
        return F.pad(images, [0, columns * wide - width, 0, rows * tall - height])

    def feature_maps(self, pixels: Tensor, attn_mask: Tensor | None = None) -> list[Tensor]:
        """Whole cells at `pixel_scale` -> (batch, channels, rows, columns) for each scale."""
        maps: list[Tensor] = []
        for scale in self.scales:
            x, layout, _ = self._encode(rescaled(pixels, scale / self.pixel_scale), None, attn_mask, may_drop=False)
            x = self._finish(x, layout)
            maps.append(as_map(x[:, self.num_prefix_tokens :], layout) if self.neck is None else x)
        return maps

    def decode(self, maps: list[Tensor], pixels: Tensor) -> Tensor:
        """The logits of the same pixels, at the head's own resolution."""
        # On Apple's GPUs, BatchNorm gets the gradients of a channels-last tensor wrong.
        x = self.pixel_head([features.contiguous() for features in maps], pixels.contiguous())
        return self.head(self.head_drop(x.permute(0, 2, 3, 1))).permute(0, 3, 1, 2).contiguous()

    def forward_head(self, x: Tensor, pre_logits: bool = False, patch_valid: Tensor | None = None) -> Tensor:
        raise ValueError("A segmenter pools nothing. Call it on the images, or create it with pixel_head_chans=0.")

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        if global_pool:
            raise ValueError("A segmenter pools nothing. Leave out global_pool, or create it with pixel_head_chans=0.")
        super().reset_classifier(num_classes)

    def prune_intermediate_layers(
        self, indices: int | list[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        if prune_head:
            self.pixel_head = nn.Identity()
            update_model_args(self, pixel_head_chans=0)
        return super().prune_intermediate_layers(indices, prune_norm, prune_head)


def _cell(patch: list[int], coarsest_scale: float, stride: int) -> list[int]:
    sides = [int(side / min(coarsest_scale, 1.0)) for side in patch]
    return [side * stride // math.gcd(side, stride) for side in sides]


def rescaled(pixels: Tensor, scale: float) -> Tensor:
    if scale > 1:
        return F.interpolate(pixels, scale_factor=scale, mode="bilinear")
    return pixels if scale == 1 else F.avg_pool2d(pixels, int(1 / scale))


@leaf
def _plain_images(x: Tensor, image_sizes: Tensor | None) -> Tensor:
    if image_sizes is not None or not isinstance(x, Tensor):
        raise ValueError("A segmenter takes one tensor of images, and no image_sizes. Give it crops of one size.")
    return x
