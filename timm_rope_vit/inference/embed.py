"""One vector for each image."""

from collections.abc import Callable

from torch import Tensor

from ..hub.tasks import has_projection
from ..models.timm_api import TimmModel


def embedder(model: TimmModel) -> Callable[[Tensor], Tensor]:
    """Images -> (images, width): what a classifier reads, or CLIP's projection into the space that text shares."""
    if has_projection(model):
        return model
    return lambda images: model.forward_head(model.forward_features(images), pre_logits=True).flatten(1)
