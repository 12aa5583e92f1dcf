"""Run transformers' SAM with our attention."""

import copy
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

Sam = TypeVar("Sam", bound=nn.Module)


def speed_up_sam(sam: Sam) -> Sam:
    """Give a transformers `SamModel` our encoder, in place, and return it.

    It computes the same masks in less time and memory, and also takes the processor's output at other sizes and
    without padding. Its modules and parameters stay the same objects, so `save_pretrained` writes a stock model,
    and optimizers and LoRA adapters serve both. The encoder no longer returns its attention weights.
    """
    from . import sam_modules as ours  # transformers is optional

    if isinstance(sam, ours.SamModel):
        return sam
    model: Any = sam
    if type(model) is not ours.stock.SamModel:
        raise ValueError(f"speed_up_sam takes transformers' SamModel, unwrapped, not a {type(sam).__name__}.")
    encoder = model.vision_encoder
    classes: dict[Any, Any] = {
        model: ours.SamModel,
        encoder: ours.SamVisionEncoder,
        encoder.patch_embed: ours.PatchEmbeddings,
    }
    for layer in encoder.layers:
        classes |= {layer: ours.Layer, layer.attn: ours.Attention}
    if any("forward" in vars(module) or not isinstance(module, cls.__bases__) for module, cls in classes.items()):
        raise ValueError(
            "This SAM's encoder is patched or wrapped, as by a device_map. Load it plainly, and speed it up first."
        )
    with torch.device("meta"):  # transformers learns which outputs a class records when it first builds one
        ours.SamModel(copy.deepcopy(model.config))
        ours.SamVisionEncoder(copy.deepcopy(encoder.config))
    for module, cls in classes.items():
        module.__class__ = cls
    crop = partial(ours.crop_decoder_inputs, model.shared_image_embedding)
    model.mask_decoder.register_forward_pre_hook(crop, with_kwargs=True)
    model.mask_decoder.register_forward_hook(ours.pad_decoder_masks)
    return sam
