"""Small models that between them use every option of position, and batches of mixed sizes for them."""

import timm
import torch
import torch.nn.functional as F
from support import SMALL_VIT, TINY, sharpen, small
from timm.data.naflex_transforms import patchify_image

from timm_rope_vit import register_encoding


@register_encoding("rel_bias", "test-fraction")
class FractionOfTheSide(torch.nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.register_buffer("slopes", torch.tensor([3.0, -2.0], device=spec.device), persistent=False)

    def forward(self, grid):
        dy, dx = (torch.arange(1 - side, side, device=self.slopes.device) / side for side in grid)
        return (self.slopes[0] * dy[:, None] + self.slopes[1] * dx)[None]


@register_encoding("rope", "test-fraction")
class FractionOfTheGrid(torch.nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.register_buffer("freqs", torch.full([spec.head_dim // 2], 9.0, device=spec.device), persistent=False)

    def forward(self, grid):
        return torch.linspace(0, 1, grid[0] * grid[1], device=self.freqs.device)[:, None, None] * self.freqs


SAM = {"rel_bias": "decomposed", "window_mode": "padded", "neck_chans": 8, "class_token": False, "abs_pos": True}
MLP = {"rel_bias": "mlp", "rel_bias_dim": 8}
VITS = {
    "axial": (TINY[0], {}),
    "rescaled": (TINY[1], {"rope_coords": "rescaled", "abs_pos": True, "global_pool": "avg", "reg_tokens": 2}),
    "centered": (TINY[0], {"rope_coords": "centered", "global_pool": "map", "qk_norm": True}),
    "table": (TINY[2], {"global_pool": "avgmax", "pool_include_prefix": True}),
    "cropping": (TINY[2], {"dynamic_img_pad": False, "abs_pos": True, "pos_embed_antialias": False}),
    "mlp": (TINY[2], MLP | {"rel_bias_mode": "swin", "global_pool": "token_avg"}),
    "alibi": (TINY[0], {"rel_bias": "alibi", "rope_coords": "rescaled", "class_token": False, "global_pool": "max"}),
    "windows": (TINY[1], {"window_size": (3, 4), "global_attn_indexes": [1], "rel_bias": "table"}),
    "sam": (TINY[2], SAM | {"window_size": 3, "global_attn_indexes": [1], "rope": "mixed"}),
    "registered": (TINY[0], {"rope": "test-fraction", "rel_bias": "test-fraction"}),
}
SWINS = {
    "swin axial": (TINY[3], {"abs_pos": True, "rope_coords": "rescaled"}),
    "swin mixed": (TINY[4], {"rel_bias": "alibi", "global_pool": "max", "window_size": (3, 5)}),
    "swin table": (TINY[5], {}),
    "swinv2": (TINY[4], MLP | {"post_norm": True, "cosine_attn": True}),
    "swin registered": (TINY[3], {"rope": "test-fraction", "rel_bias": "test-fraction"}),
}
DESIGNS = VITS | SWINS
SIZES = [(27, 14), (9, 33), (16, 16), (5, 4)]
WHOLE_PATCHES = [(28, 12), (8, 36), (16, 16), (4, 4)]


def model_of(design, **options):
    name, arguments = DESIGNS[design]
    return small(name, **arguments | options)


def volume_model(name, **options):
    window = {"window_size": (2, 3, 4)} if name.startswith("swin") else {}
    return small(name, **{"img_size": (4, 16, 16), "patch_size": (2, 4, 4)} | window | options)


def plain_vit(**options):
    model = sharpen(timm.create_model("vit_tiny_patch16_224", **SMALL_VIT | {"num_classes": 5} | options))
    model.pos_embed.data *= 6  # so that position matters as much as in a real model
    return model


def images_of(sizes):
    return [torch.randn(3, *size, requires_grad=True) for size in sizes]


def padded(images, value=torch.nan):
    """A batch that is larger than any of its images, and their sizes."""
    sizes = torch.tensor([image.shape[1:] for image in images])
    lacking = (sizes.amax(0) + 3 - sizes).flip(1)
    pads = torch.stack((torch.zeros_like(lacking), lacking), dim=2).flatten(1).tolist()
    return torch.stack([F.pad(image, pad, value=value) for image, pad in zip(images, pads, strict=True)]), sizes


def naflex(images, slots=30):
    """A batch as timm's loader makes it, but with NaN for its padding."""
    columns = zip(*(patchify_image(image, (4, 4)) for image in images), strict=True)
    return {
        key: torch.stack([F.pad(x, (0, 0) * (x.ndim - 1) + (0, slots - len(x)), value=value) for x in column])
        for key, column, value in zip(
            ("patches", "patch_coord", "patch_valid"), columns, (torch.nan, 0, 0), strict=True
        )
    } | {"seq_len": slots}
