"""Read torchvision's Video Swin as our arguments and our state dict."""

from pathlib import Path
from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn
from torchvision.models import get_model, get_model_weights
from torchvision.models.swin_transformer import PatchMerging, SwinTransformerBlock
from torchvision.models.video.swin_transformer import PatchEmbed3d

from ..formats.format import Target, require
from ..formats.tensors import mlp_ratio
from ..formats.video_swin import VIDEO_SWIN
from ..models.timm_api import TimmModel
from .description import Description
from .timm_parts import activation, only

VIDEO_SWINS = ("swin3d_t", "swin3d_s", "swin3d_b")
# How frames are prepared for all of torchvision's weights. The model itself does not say.
_FRAMES = {
    "interpolation": "bilinear",
    "crop_pct": 224 / 256,
    "mean": IMAGENET_DEFAULT_MEAN,
    "std": IMAGENET_DEFAULT_STD,
}


def load_video_swin(name: str) -> TimmModel:
    """The model with torchvision's default weights, and their class names."""
    weights = get_model_weights(name)["DEFAULT"]
    model: Any = get_model(name)
    try:  # left to itself, torchvision would unpickle whatever the file holds
        model.load_state_dict(weights.get_state_dict(check_hash=True, weights_only=True))
    except OSError as error:
        raise OSError(
            f"Cannot download {weights.url} ({error}). Check the connection, or put that file in "
            f"{Path(torch.hub.get_dir(), 'checkpoints')}."
        ) from error
    model.pretrained_cfg = {"label_names": list(weights.meta["categories"])}
    return model.eval()


def describe_video_swin(model: Any) -> Description:
    stem, stages = model.patch_embed, list(model.features[::2])
    blocks = [block for stage in stages for block in stage]
    require(type(stem) is PatchEmbed3d, f"the stem {type(stem).__name__}")
    for layers, known in ((blocks, SwinTransformerBlock), (model.features[1::2], PatchMerging)):
        for layer in layers:
            require(type(layer) is known, f"{type(layer).__name__} layers")
    norms = [module for name, module in model.named_modules() if name.endswith(("norm", "norm1", "norm2"))]
    for norm in norms:
        require(type(norm) is nn.LayerNorm, f"the norm {type(norm).__name__}")
    require(type(model.head) in (nn.Linear, nn.Identity), f"the head {type(model.head).__name__}")

    last, patch = blocks[-1], stem.proj.kernel_size
    window = only({tuple(block.attn.window_size) for block in blocks}, "a window")
    # torchvision records no size. This is the smallest at which every map is whole windows and depth is shifted,
    # and for the published models it is the size of their training, (32, 224, 224).
    windows_across = (2, *[2 ** (len(stages) - 1)] * 2)
    size = tuple(count * side * pixels for count, side, pixels in zip(windows_across, window, patch, strict=True))
    args = {
        "img_size": size,
        "patch_size": patch,
        "in_chans": stem.proj.in_channels,
        "num_classes": getattr(model.head, "out_features", 0),
        "embed_dim": stem.proj.out_channels,
        "depths": [len(stage) for stage in stages],
        "num_heads": [stage[0].attn.num_heads for stage in stages],
        "window_size": [window] * len(stages),
        "rope": "none",
        "rel_bias": "table",
        "abs_pos": False,
        "mlp_ratio": mlp_ratio(blocks[0].mlp[0].out_features, stem.proj.out_channels),
        "act_layer": activation(last.mlp[1]),
        "norm_eps": only({norm.eps for norm in norms}, "a norm's eps"),
        "proj_drop_rate": last.attn.dropout,
        "attn_drop_rate": last.attn.attention_dropout,
        "drop_path_rate": last.stochastic_depth.p,
    }
    cfg = _FRAMES | {"input_size": (args["in_chans"], *size[1:]), "license": "unknown"}
    state = VIDEO_SWIN.translate(model.state_dict(), Target(args, size[1:]))
    return Description("swin", args, state, cfg | getattr(model, "pretrained_cfg", {}))
