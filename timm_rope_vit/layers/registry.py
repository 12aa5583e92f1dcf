"""The encodings that a model can ask for by name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeVar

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


def _axial(spec: EncodingSpec) -> nn.Module:
    return AxialRope(
        spec.head_dim, spec.rope_theta, spec.rope_axes, spec.rope_coords, spec.grid, spec.device, spec.dtype
    )


def _mixed(spec: EncodingSpec) -> nn.Module:
    theta, axes, coords = spec.rope_theta, spec.rope_axes, spec.rope_coords
    return MixedRope(spec.head_dim, spec.num_heads, theta, axes, coords, spec.grid, spec.device, spec.dtype)


def _table(spec: EncodingSpec) -> nn.Module:
    has_prefix = spec.num_prefix_tokens > 0
    return RelativeBias(spec.num_heads, spec.grid, has_prefix, spec.device, spec.dtype, spec.coords or "rescaled")


def _mlp(spec: EncodingSpec) -> nn.Module:
    rule_of_the_mode = "rescaled" if spec.rel_bias_mode == "swin" and spec.pretrained_grid is None else "index"
    return MlpBias(
        spec.num_heads,
        spec.rel_bias_dim,
        spec.rel_bias_mode,
        spec.pretrained_grid,
        spec.device,
        spec.dtype,
        num_axes=len(spec.grid),
        train_grid=None if spec.coords in (None, rule_of_the_mode) else spec.grid,
    )


def _alibi(spec: EncodingSpec) -> nn.Module:
    return DistanceBias(spec.num_heads, spec.rope_coords, spec.grid, spec.device, spec.dtype)


def _decomposed(spec: EncodingSpec) -> nn.Module:
    return DecomposedBias(spec.head_dim, spec.grid, spec.device, spec.dtype, spec.coords or "rescaled")


_factories: dict[str, dict[str, Factory]] = {"rope": {"axial": _axial, "mixed": _mixed}, "rel_bias": {"table": _table}}
# The manual reserves only the names above, so a program's own encoding takes the place of one of these.
_replaceable: dict[str, dict[str, Factory]] = {
    "rope": {},
    "rel_bias": {"mlp": _mlp, "alibi": _alibi, "decomposed": _decomposed},
}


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
