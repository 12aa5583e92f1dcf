"""One vector for each image."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


def embedder(model: Any) -> Callable[[Tensor], Tensor]:
    """Images -> (images, width): what a classifier reads, or CLIP's projection into the space that text shares."""
    if _has_projection(model):
        return model
    return lambda images: model.forward_head(model.forward_features(images), pre_logits=True).flatten(1)


def _has_projection(model: Any) -> bool:
    """timm stores CLIP's projection as a head with a bias of zero, which no trained classifier has."""
    is_clip = not isinstance(getattr(model, "norm_pre", nn.Identity()), nn.Identity)
    head = model.get_classifier()
    return is_clip and isinstance(head, nn.Linear) and (head.bias is None or not head.bias.any())
