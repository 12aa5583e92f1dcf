"""Store a student of limited rank as one of our updates, which `timm_rope_vit/formats/updates.py` describes."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from timm_rope_vit.formats.format import State
from timm_rope_vit.formats.updates import fingerprint, load_update
from timm_rope_vit.models.backbone import Backbone

_INT8_MAX = 127
_FACTORS = ("up", "down", "basis")


def update_of(student: Backbone, source: State) -> State:
    """What `save_update` takes: the factors of each matrix, and the change in every other tensor."""
    changes = {_key_in_update(key): tensor - source.get(key, 0) for key, tensor in student.state_dict().items()}
    return {key: change for key, change in changes.items() if change.any()}


def save_update(update: State, source: State, source_name: str, file: Path) -> None:
    """`update` has its entries in float32, less the scales."""
    stored = {}
    for key, tensor in update.items():
        name, _, part = key.partition(":")
        if part == "up":
            stored[key], up_scale = _in_8_bits(tensor, dim=0)
            stored[f"{name}:down"], down_scale = _in_8_bits(update[f"{name}:down"], dim=1)
            stored[f"{name}:scale"] = up_scale * down_scale
        elif part != "down":
            stored[key] = tensor if ".rope." in key else tensor.half()  # a frequency's error grows with the distance
    notes = {"source": source_name, "fingerprint": fingerprint(source)}
    save_file({key: tensor.contiguous() for key, tensor in stored.items()}, file, notes)


def continue_from(file: Path, student: Backbone, teacher: Backbone) -> None:
    """Give a student of limited rank the weights of a saved update."""
    update, source = load_update(file), teacher.state_dict()
    for name in [key.removesuffix(":scale") for key in update if key.endswith(":scale")]:
        root = update[f"{name}:scale"].sqrt()  # both factors train at one rate, so they share their scale
        update[f"{name}:up"] *= root
        update[f"{name}:down"] *= root[:, None]
    state = {key: source.get(key, 0) + update.get(_key_in_update(key), 0) for key in student.state_dict()}
    student.load_state_dict(state)


def _key_in_update(key: str) -> str:
    layer, _, name = key.rpartition(".")
    return f"{layer}.weight:{name}" if name in _FACTORS else key


def _in_8_bits(factor: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The integers, and the scale of each of the factor's vectors along `dim`."""
    scale = factor.abs().amax(dim).clamp(min=1e-12) / _INT8_MAX
    return (factor / scale.unsqueeze(dim)).round().to(torch.int8), scale
