"""Read arguments that arrive as text, as `--model-kwargs abs_pos=false` and YAML's `1e-5` do."""

import inspect
import json
from collections.abc import Sequence
from types import UnionType
from typing import Any, get_args, get_origin

from ..formats.older_files import TEXT_IS_READ, is_flag_of_format_1
from .backbone import Backbone
from .timm_names import under_our_names

_WORDS = {bool: "true or false", int: "a whole number", float: "a number", list: "a list such as [2, 4]"}
_BUILDER_TYPES = {"features_only": bool, "dynamic_img_size": bool, "out_indices": int | Sequence[int] | None}


def read_text_values(backbone: type[Backbone], arguments: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """The arguments under our names, with text read as the value that it stands for. `saved` are a config.json's."""
    types = {name: p.annotation for name, p in inspect.signature(backbone).parameters.items()} | _BUILDER_TYPES
    arguments = under_our_names(arguments, types)
    meanings: dict[str, Any] = {}
    old_flags = {}
    for name, value in arguments.items():
        annotation = types.get(name, str)
        options = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
        if isinstance(value, str) and str not in options:
            if bool in options and is_flag_of_format_1(name, value, saved):
                old_flags[name] = bool(value)
            else:
                meanings[name] = _meaning(name, value, options)
    # timm leaves out an argument that is None, so that the default applies.
    read = {name: value for name, value in (arguments | meanings).items() if meanings.get(name, "") is not None}
    return read | old_flags | ({TEXT_IS_READ: True} if meanings and not old_flags else {})


def _meaning(name: str, text: str, options: tuple[Any, ...]) -> Any:
    kinds = {list if get_origin(option) is Sequence else option for option in options}
    try:
        value = json.loads(text.lower().replace("none", "null").replace("(", "[").replace(")", "]"))
    except ValueError:
        value = text
    if type(value) not in kinds and not (type(value) is int and kinds & {float, bool}):
        wanted = " or ".join(word for kind, word in _WORDS.items() if kind in kinds) or "a torch.dtype"
        raise ValueError(f"{name} must be {wanted}, not the text {text!r}.")
    return bool(value) if bool in kinds and value is not None else value
