"""One vector for each image."""

from collections.abc import Callable

from torch import Tensor

from ..hub.tasks import has_projection, is_segmenter
from ..models.timm_api import TimmModel


def embedder(model: TimmModel) -> Callable[[Tensor], Tensor]:
    """Images -> (images, width): what a classifier reads, or CLIP's projection into the space that text shares."""
    if is_segmenter(model):
        raise ValueError("A segmenter pools nothing. Add --dense for its feature maps, or embed with its backbone.")
    if has_projection(model):
        return model
    return lambda images: model.forward_head(model.forward_features(images), pre_logits=True).flatten(1)
