"""Read a timm or torchvision model, or one of ours, as our arguments and state dict, or name the option that we lack.

Everything is read from the modules, not from the model's name, so it works on the meta device and
on models built with any arguments.
"""

from typing import Any

from timm.models import swin_transformer, swin_transformer_v2
from torchvision.models.video import SwinTransformer3d

from ..formats.format import Target, require
from ..formats.swin import SWIN, SWINV2, V2_ARGS
from ..hub.folder import model_arguments
from ..models.backbone import Backbone
from ..models.features import Features
from .description import Description
from .from_torchvision import describe_video_swin
from .timm_parts import activation, carried_cfg, drop_rates, only, shared_args
from .timm_vit import VITS, describe_vit


def describe(model: Any) -> Description:
    if isinstance(model, Backbone):
        args = model_arguments(model) | drop_rates(model)
        return Description(model.family, args, dict(model.state_dict()), carried_cfg(model))
    if isinstance(model, Features):
        raise ValueError("Convert the model without features_only, save it, and load that folder with features_only.")
    if type(model) in (swin_transformer.SwinTransformer, swin_transformer_v2.SwinTransformerV2):
        return _swin(model)
    if type(model) is SwinTransformer3d:
        return describe_video_swin(model)
    require(not hasattr(model, "dist_token"), "a distillation token")
    if type(model) in VITS:
        return describe_vit(model)
    raise ValueError(
        f"Cannot convert a {type(model).__name__}. convert takes timm's VisionTransformer, Beit, Eva, "
        "VisionTransformerRelPos, VisionTransformerSAM, SwinTransformer and SwinTransformerV2, torchvision's "
        "SwinTransformer3d, and transformers' models, whole and unwrapped, or a name, Hub id or folder."
    )


def _swin(model: Any) -> Description:
    stages = [list(stage.blocks) for stage in model.layers]
    blocks = [block for stage in stages for block in stage]
    args = shared_args(model, stages[0])
    require(stages[0][0].attn.proj.in_features == args["embed_dim"], "head_dim")
    args |= {
        "global_pool": model.head.global_pool.pool_type,
        "depths": [len(stage) for stage in stages],
        "num_heads": [stage[0].attn.num_heads for stage in stages],
        "window_size": [tuple(stage[0].window_size) for stage in stages],
        "always_partition": only({block.always_partition for block in blocks}, "always_partition"),
        "rel_bias": "table",
        "abs_pos": False,
        "qkv_bias": blocks[0].attn.qkv.bias is not None,
        "act_layer": activation(blocks[0].mlp.act),
    }
    is_v2 = type(model) is swin_transformer_v2.SwinTransformerV2
    if is_v2:
        counted_in = [tuple(stage[0].attn.pretrained_window_size) for stage in stages]
        args |= V2_ARGS | {
            "qkv_bias": blocks[0].attn.q_bias is not None,
            "pretrained_window_sizes": [window if window[0] else 0 for window in counted_in],
        }
    sides = [pair for block in blocks for pair in zip(block.input_resolution, block.window_size, strict=True)]
    sides += zip(args["img_size"], args["patch_size"], strict=True)
    caveat = None
    if any(side % unit for side, unit in sides):
        caveat = "At this img_size timm's Swin attends to its padding and across opposite edges, which ours masks"
    state = (SWINV2 if is_v2 else SWIN).translate(model.state_dict(), Target(args, args["img_size"]))
    return Description("swin", args, state, carried_cfg(model), caveat)
