"""The encodings that a model can ask for by name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from .bias import DecomposedBias, MlpBias, RelativeBias
from .checks import check_choice
from .distance import DistanceBias
from .rope import AxialRope, MixedRope


@dataclass(frozen=True)
class EncodingSpec:
    """What a registered encoding is told about the attention layer that it will serve."""

    num_heads: int
    head_dim: int
    grid: tuple[int, ...]  # the patches of `img_size`, or Swin's window
    num_prefix_tokens: int
    rope_theta: float
    rope_axes: str
    rope_coords: str
    device: torch.device | str | None
    dtype: torch.dtype | None
    rel_bias_dim: int = 128
    rel_bias_mode: str = "cr"
    pretrained_grid: tuple[int, ...] | None = None  # the stage's entry in Swin's `pretrained_window_sizes`
    coords: str | None = None  # the model's rule at other sizes, if it has one; `rope_coords` then follows it


Factory = Callable[[EncodingSpec], nn.Module]
FactoryT = TypeVar("FactoryT", bound=Factory)

_factories: dict[str, dict[str, Factory]] = {
    "rope": {
        "axial": lambda s: AxialRope(s.head_dim, *_rope_options(s)),
        "mixed": lambda s: MixedRope(s.head_dim, s.num_heads, *_rope_options(s)),
    },
    "rel_bias": {"table": lambda s: RelativeBias(s.num_heads, s.grid, s.num_prefix_tokens > 0, *_table_options(s))},
}
# These came after programs could register names, so a program's own encoding of the same name takes their place.
_replaceable: dict[str, dict[str, Factory]] = {
    "rope": {},
    "rel_bias": {
        "mlp": lambda s: _mlp_bias(s),
        "alibi": lambda s: DistanceBias(s.num_heads, s.rope_coords, s.grid, s.device, s.dtype),
        "decomposed": lambda s: DecomposedBias(s.head_dim, s.grid, *_table_options(s)),
    },
}


def _table_options(s: EncodingSpec) -> tuple[Any, ...]:
    return s.device, s.dtype, s.coords or "rescaled"


def _mlp_bias(s: EncodingSpec) -> nn.Module:
    own_rule = "rescaled" if s.rel_bias_mode == "swin" and s.pretrained_grid is None else "index"
    options = s.pretrained_grid, s.device, s.dtype, len(s.grid), None if s.coords in (None, own_rule) else s.grid
    return MlpBias(s.num_heads, s.rel_bias_dim, s.rel_bias_mode, *options)


def _rope_options(s: EncodingSpec) -> tuple[Any, ...]:
    return s.rope_theta, s.rope_axes, s.rope_coords, s.grid, s.device, s.dtype


def register_encoding(slot: Literal["rope", "rel_bias"], name: str) -> Callable[[FactoryT], FactoryT]:
    """Make a class or function available to every model as `rope=name` or `rel_bias=name`.

    It is called with an `EncodingSpec`, once per block, and returns a module that maps a grid
    (height, width) to angles (height * width, heads or 1, head_dim / 2) for `"rope"`, or to one
    value per offset (heads or 1, 2 height - 1, 2 width - 1) for `"rel_bias"`. In a model with three
    axes, the grid has three sides.
    """
    check_choice("slot", slot, _factories)
    if name == "none" or name in _factories[slot]:
        raise ValueError(f"{slot}={name!r} is taken, and saved models may rely on it. Choose another name.")

    def register(factory: FactoryT) -> FactoryT:
        _factories[slot][name] = factory
        return factory

    return register


def build_encoding(slot: str, name: str, spec: EncodingSpec) -> nn.Module | None:
    factories = _replaceable[slot] | _factories[slot]
    check_choice(slot, name, [*factories, "none"])
    return None if name == "none" else factories[name](spec)
