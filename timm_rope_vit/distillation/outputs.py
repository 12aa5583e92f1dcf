"""The outputs in which a student is compared with its teacher."""

from typing import NamedTuple

from torch import Tensor

from ..models.backbone import Backbone


class Outputs(NamedTuple):
    patches: Tensor  # (images, rows, columns, width)
    pooled: Tensor  # (images, width)
    logits: Tensor  # without a head, the pooled vector again
    inner: list[Tensor]  # the outputs of some blocks, (images, width, rows, columns)


def outputs_of(model: Backbone, images: Tensor, blocks: list[int]) -> Outputs:
    images = images[:, : model.in_chans]
    features, inner = model.forward_intermediates(images, blocks) if blocks else (model.forward_features(images), [])
    patches = model.as_feature_map(features, images.shape[2:])
    pooled = model.forward_head(features, pre_logits=True)
    logits = model.get_classifier()(pooled)
    return Outputs(patches.float(), pooled.flatten(1).float(), logits.float(), [x.float() for x in inner])
