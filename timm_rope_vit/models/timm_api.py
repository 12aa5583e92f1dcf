"""The type of a model that timm built. timm declares only `nn.Module`, whose attributes are all tensors or modules."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

import timm
from torch import Tensor, nn

if TYPE_CHECKING:  # TorchScript would read the annotations, and timm's own models do not inherit from this

    class TimmModel(nn.Module):
        pretrained_cfg: dict[str, Any]
        num_classes: int
        num_features: int
        head_hidden_size: int
        forward_features: Callable[..., Tensor]
        forward_head: Callable[..., Tensor]
        forward_intermediates: Callable[..., Any]
        get_classifier: Callable[..., nn.Module]
        group_matcher: Callable[..., dict[str, Any]]
        reset_classifier: Callable[..., None]
        set_input_size: Callable[..., None]

else:
    TimmModel = nn.Module


def create_model(name: str, **arguments: Any) -> TimmModel:
    return cast(TimmModel, timm.create_model(name, **arguments))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch to eval mode, and afterwards give each module its own mode back, as `model.train()` would not."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training
