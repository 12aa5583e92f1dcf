"""All that exists only to open files from our earlier releases. Their weights need no migration.

timm saves arguments as they were typed, and in format 1 any text switched a flag on, "false" included.
"""

from typing import Any

TEXT_IS_READ = "text_is_read"  # saved beside the arguments of a model whose text was read for its meaning
_FALSE = ("false", "no", "off", "0")


def is_flag_of_format_1(name: str, text: str, saved: dict[str, Any]) -> bool:
    """Whether a flag's text comes from a config.json, whose arguments are `saved`, that took it for true."""
    return saved.get(name) == text and TEXT_IS_READ not in saved


def misread_flags(model_kwargs: dict[str, Any]) -> dict[str, bool]:
    """The values that format 1 gave to these of train.py's arguments. A run does not record its format."""
    return {name: True for name, value in model_kwargs.items() if isinstance(value, str) and value.lower() in _FALSE}
