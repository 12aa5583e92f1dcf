"""A class for each pixel of an image, at its own size."""

import math

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..data.images import ImageFile
from ..data.masks.paints import UNPAINTED
from ..models.pixel_head import REACH
from ..models.vit import VisionTransformer
from .dense import dense_features, dense_transform
from .running import preprocess

_BAND_VALUES = 2**26  # logits and features that are held at once
_OVERLAY_OPACITY = 0.5


@torch.inference_mode()
def segment(model: VisionTransformer, file: ImageFile) -> np.ndarray:
    """(height, width): the argmax of the model's logits, which would not all fit in memory."""
    if model.num_classes > UNPAINTED:
        raise ValueError(f"A mask holds {UNPAINTED} classes, but the model has {model.num_classes}. Call it in Python.")
    pixels = preprocess(model, file, dense_transform(model))[None].to(next(model.parameters()).device)
    height, width = pixels.shape[2:]
    pixels = model.patch_embed.whole_patches(pixels)
    patches = dense_features(model)(pixels).movedim(-1, 1)
    return _in_bands(model, patches, pixels)[:height, :width].cpu().numpy()


def overlay(photo: Image.Image, classes: np.ndarray, colours: np.ndarray) -> Image.Image:
    return Image.blend(photo.convert("RGB"), Image.fromarray(colours[classes]), _OVERLAY_OPACITY)


def _in_bands(model: VisionTransformer, patches: Tensor, pixels: Tensor) -> Tensor:
    """The head is local, so a band of rows with a margin gives what the whole image would."""
    tall = model.patch_embed.patch_size[0]
    margin = math.ceil(REACH / tall) + 1  # in rows of patches; the last is interpolated with its neighbour
    values_per_row = tall * pixels.shape[3] * (model.num_classes + model.head_hidden_size)
    rows = max(_BAND_VALUES // values_per_row, margin)
    bands = []
    for start in range(0, patches.shape[2], rows):
        top, bottom = max(start - margin, 0), start + rows + margin
        logits = model.forward_pixels(patches[:, :, top:bottom], pixels[:, :, top * tall : bottom * tall])
        own = logits[0, :, (start - top) * tall :][:, : rows * tall]
        bands.append(own.movedim(0, -1).argmax(dim=-1).byte())
    return torch.cat(bands)
