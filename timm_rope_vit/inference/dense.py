"""The feature map of a whole image at its own size, and a picture of it."""

import math
from collections.abc import Callable

import torch
from PIL import Image
from torch import Tensor

from ..models.backbone import Backbone
from .running import Transform, normalising

MAX_GLOBAL_PIXELS = 4096 * 4096  # half an hour for a ViT-S on two cores, and four times that at twice the pixels
_PICTURE_SIDE = 1024  # the least length of a picture's longer side
_SAMPLE = 2**14  # patches that decide the components and the colours' range


def dense_transform(model: Backbone) -> Transform:
    """Only normalise an image. Refuse one at which global attention would take hours."""
    is_linear = all(info.window is not None for info in model.describe_blocks())

    def transform(image: Image.Image) -> Tensor:
        if not is_linear and image.width * image.height > MAX_GLOBAL_PIXELS:
            raise ValueError(
                f"above {MAX_GLOBAL_PIXELS:,} pixels, this model's global attention would take hours. "
                "Scale the image down, or make the model's time linear with `timm-rope-vit distil`."
            )
        return normalising(model, image)

    return transform


def dense_features(model: Backbone) -> Callable[[Tensor], Tensor]:
    """Images -> (images, rows, columns, width), after the last norm."""

    def features(images: Tensor) -> Tensor:
        return model.as_feature_map(model.forward_features(images), images.shape[2:])

    return features


def principal_picture(features: Tensor) -> Image.Image:
    """The first three principal components of (rows, columns, width) as colours, with one pixel for each patch."""
    tokens = features.flatten(0, 1)
    chosen = torch.randperm(len(tokens), generator=torch.Generator().manual_seed(0))[:_SAMPLE]
    centred = tokens[chosen] - tokens[chosen].mean(dim=0)
    components = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -3:].flip(1)
    scores = tokens @ components
    low, high = scores[chosen].quantile(torch.tensor([0.01, 0.99]), dim=0)  # a few tokens lie far outside
    colours = ((scores - low) / (high - low).clamp(min=1e-12)).clamp(0, 1)
    return Image.fromarray((255 * colours).round().byte().view(*features.shape[:2], 3).numpy())


def enlarged(picture: Image.Image) -> Image.Image:
    """Each patch as a square of pixels, so that a person can look at it."""
    zoom = math.ceil(_PICTURE_SIDE / max(picture.size))
    return picture.resize((picture.width * zoom, picture.height * zoom), Image.Resampling.NEAREST)
