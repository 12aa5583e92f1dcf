"""The outputs in which a student is compared with its teacher."""

from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor

from ..models.backbone import Backbone, blocks_in


class Outputs(NamedTuple):
    patches: Tensor  # (images, width, rows, columns)
    pooled: Tensor  # (images, width)
    logits: Tensor  # without a head, the pooled vector again
    # What each attention and each MLP of a ViT adds. Unlike a block's output, that holds no absolute embedding.
    branch_maps: Tensor | None = None  # (images, branches, width, rows, columns)
    branch_prefixes: Tensor | None = None  # (images, branches, width, prefix tokens)


def outputs_of(model: Backbone, images: Tensor, with_branches: bool = False) -> Outputs:
    branches: list[Tensor] = []
    with ExitStack() as hooks:
        for block in blocks_in(model) if with_branches else ():
            for last_layer in (block.ls1, block.ls2):
                hooks.enter_context(last_layer.register_forward_hook(lambda _, __, added: branches.append(added)))
        features = model.forward_features(images[:, : model.in_chans])
    patches = model.as_feature_map(features, images.shape[2:]).movedim(-1, 1)
    pooled = model.forward_head(features, pre_logits=True)
    logits = model.get_classifier()(pooled)
    outputs = Outputs(patches.float(), pooled.flatten(1).float(), logits.float())
    if not with_branches:
        return outputs
    grid = patches.shape[2:]
    tokens = torch.stack(branches, dim=1).float().mT  # (images, branches, width, tokens)
    prefixes, maps = tokens.tensor_split([-grid.numel()], dim=3)
    return outputs._replace(branch_maps=maps.unflatten(3, grid), branch_prefixes=prefixes)
