"""What is known about one way of storing weights."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

State = dict[str, Tensor]
Args = dict[str, Any]  # arguments of our backbones
Config = dict[str, Any]  # the contents of a JSON file
Size = tuple[int, int]

# What only masked pretraining uses: the token of a hidden patch, and MAE's and BEiT's heads.
_PRETRAINING = r"(mask_token|masked_embed|decoder_(embed|pos_embed|blocks|norm|pred)|lm_head)\b"


@dataclass(frozen=True)
class Target:
    """The model that the weights are going into."""

    args: Args  # with `window_size` as one window per stage
    trained_size: Size  # the image size that the weights are said to have been trained at


@dataclass(frozen=True)
class Format:
    """A checkpoint format: how to recognise it, how its tensors become ours, and what they leave unsaid.

    Args:
        name: How messages refer to it.
        backbone: The backbone that computes the same function, or None for our own format, which serves both.
        evidence: A pattern for a key that no format later in `FORMATS` has.
        reshape: Turns the renamed tensors into our state dict.
        keys: Substitutions that apply to every key, in order. None drops the keys that match.
        conventions: The arguments that the tensors cannot show, although the outputs depend on them.
        model_types: The values of `model_type` in a `config.json` that declare this format.
        read_config: Gives our arguments for that config and the renamed tensors, or refuses a value by name.
        caveat: Says why the model with these arguments computes another function than the source, if it does.
    """

    name: str
    backbone: Literal["vit", "swin"] | None
    evidence: str
    reshape: Callable[[State, Target], State]
    keys: Mapping[str, Any] = field(default_factory=dict)
    conventions: tuple[str, ...] = ()
    model_types: tuple[str, ...] = ()
    read_config: Callable[[Config, State], Args] | None = None
    caveat: Callable[[Args], str | None] = lambda args: None

    def matches(self, state: State) -> bool:
        return any(re.fullmatch(self.evidence, key) for key in state)

    def rename(self, state: State) -> State:
        for pattern, replacement in self.keys.items():
            if replacement is None:
                state = {key: tensor for key, tensor in state.items() if not re.search(pattern, key)}
            else:
                state = {re.sub(pattern, replacement, key): tensor for key, tensor in state.items()}
        return {key: tensor for key, tensor in state.items() if not re.match(_PRETRAINING, key)}

    def translate(self, state: State, target: Target) -> State:
        """Our state dict. The given one is left untouched."""
        # Reshaping adds some tensors together, and their sum in 16 bits would be rounded.
        state = {key: t.float() if t.is_floating_point() and t.element_size() < 4 else t for key, t in state.items()}
        return self.reshape(self.rename(state), target)


def require(supported: object, option: str) -> None:
    if not supported:
        raise ValueError(f"Cannot convert this model: timm_rope_vit has no option for {option}.")
