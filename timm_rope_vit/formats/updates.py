"""Our own weights, each stored as a small update to the published weights that it was distilled from.

An update takes the place of its source's absolute embedding. It is a safetensors file, with these entries for a KEY:

| `KEY`                              | is added to the source's tensor, or is new                          |
| `KEY:up`, `KEY:scale`, `KEY:down`  | are multiplied and added to a matrix; `up` and `down` are in 8 bits |
| `KEY:basis`                        | first changes the basis of each head's q and k                      |
"""

import hashlib
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from .format import State

_EMBEDDING = ("pos_embed", "pos_embed_grid")
_ENCODINGS = (".rope.", ".rel_bias.")


def needs_update(state: State) -> bool:
    """Whether these can be a source's weights. Any model that has had an update has a relative encoding."""
    return "pos_embed" in state and not any(part in key for key in state for part in _ENCODINGS)


def with_update(source: State, file: Path) -> State:
    """The source's state dict, in our keys, merged with the update in `file`. The given one is left untouched."""
    with safe_open(file, "pt") as saved:
        notes = saved.metadata()
    if fingerprint(source) != notes["fingerprint"]:
        raise ValueError(
            f"{file.stem} is an update to the weights of {notes['source']}, but these weights are different: they "
            "may be fine-tuned, damaged, or rounded to bf16. Give an unchanged copy of the source, or download it "
            "again. For relative position in weights of your own, use `timm-rope-vit distil`."
        )
    update = load_update(file)
    state = {key: tensor.cpu() for key, tensor in source.items() if key not in _EMBEDDING}
    for key, tensor in update.items():
        name, _, part = key.partition(":")
        if part == "up":
            up = tensor * update[f"{name}:scale"]
            state[name] = updated_matrix(state[name], up, update[f"{name}:down"], update.get(f"{name}:basis"))
        elif not part:
            state[name] = state[name] + tensor if name in state else tensor
    return state


def load_update(file: Path) -> State:
    return {key: tensor.float() for key, tensor in load_file(file).items()}


def updated_matrix(weight: Tensor, up: Tensor, down: Tensor, basis: Tensor | None) -> Tensor:
    """`basis`, (2 heads, head_dim, head_dim), multiplies the rows of q and k, which come first in `weight`."""
    with torch.autocast(weight.device.type, enabled=False):  # the update would be lost in a rounding of the weight
        if basis is not None:
            qk, v = weight.tensor_split([basis.shape[0] * basis.shape[1]])
            qk = basis @ qk.unflatten(0, basis.shape[:2])
            weight = torch.cat((qk.flatten(0, 1), v))
        return torch.addmm(weight, up, down)


def fingerprint(source: State) -> str:
    """A hash of the backbone's weights in float16, so that a copy in that type has the same.

    The class token is left out: its embedding has been added to it, and the sum depends on the copy's type.
    """
    digest = hashlib.sha256()
    for key in sorted(source):
        if key not in (*_EMBEDDING, "cls_token") and not key.startswith("head."):
            digest.update(source[key].to("cpu", torch.float16).contiguous().numpy().data)
    return digest.hexdigest()
