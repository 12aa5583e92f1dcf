"""Take off what compiling, checkpointing, DDP and an EMA put around a model or its blocks."""

import re
from typing import Any

from timm.models import clean_state_dict
from torch import nn

from .format import State

_INNER = ("_orig_mod", "_checkpoint_wrapped_module")


def without_wrappers(state: State) -> State:
    return {re.sub(rf"({'|'.join(_INNER)})\.", "", key): tensor for key, tensor in clean_state_dict(state).items()}


def unwrapped(model: nn.Module) -> Any:
    """The model without wrappers at any depth. It shares its tensors and hooks with `model`, which stays as it is."""
    children = model._modules
    if inner := next((name for name in (*_INNER, "module") if name in children and len(children) == 1), None):
        return unwrapped(model.get_submodule(inner))
    plain = {name: None if child is None else unwrapped(child) for name, child in children.items()}
    return model if plain == children else shallow_copy(model, _modules=plain)


def shallow_copy(model: nn.Module, **attributes: Any) -> Any:
    copy = object.__new__(type(model))
    copy.__dict__.update(model.__getstate__() | attributes)  # which leaves out a compiled forward
    return copy
