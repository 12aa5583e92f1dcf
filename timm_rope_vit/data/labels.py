"""Class names in the order of a model's outputs, from a file or from a class map."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from unicodedata import normalize

SEPARATOR = ", "  # between the names of one class, as in ImageNet's "tench, Tinca tinca"


def as_line(text: str) -> str:
    """A label as a class map can hold it. macOS decomposes accents, and timm strips lines."""
    return normalize("NFC", " ".join(text.strip("\ufeff\0").split())).encode(errors="backslashreplace").decode()


def class_name(text: str) -> str:
    """A label as a folder's name can hold it too."""
    name = as_line(text).replace("/", "\N{DIVISION SLASH}").replace("\\", "\N{SET MINUS}")
    return "\N{ONE DOT LEADER}" + name[1:] if name.startswith(".") else name


def read_labels(file: Path, outputs: int) -> list[str]:
    """One name per line. As in timm's class maps a blank line takes an output, unless the names alone fill them."""
    try:
        lines = [line.strip() for line in file.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")]
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text. Save it as UTF-8, with one class name per line.") from error
    names = [line for line in lines if line]
    if len(names) in (0, outputs):
        return names
    while len(lines) > outputs and not lines[-1]:
        lines.pop()
    return [line or unused_label(index) for index, line in enumerate(lines)]


def names_in_order(class_map: Mapping[str, int]) -> list[str]:
    """One name per index. Folders that the map sends to one class share its name."""
    merged: dict[int, list[str]] = {}
    for name, index in class_map.items():
        if name := str(name).removeprefix("\ufeff"):
            merged.setdefault(index, []).append(name)
    count = max(class_map.values(), default=-1) + 1
    return [SEPARATOR.join(merged.get(index, [unused_label(index)])) for index in range(count)]


def fit_labels(names: list[str], outputs: int, may_have_spare_outputs: bool) -> list[str]:
    """Exactly one name per output."""
    if 0 < len(names) < outputs and may_have_spare_outputs:
        warnings.warn(f"The model has {outputs} outputs for {len(names)} classes; the rest are unused.", stacklevel=2)
        return names + [unused_label(index) for index in range(len(names), outputs)]
    if names[outputs:] == [unused_label(index) for index in range(outputs, len(names))]:
        names = names[:outputs]  # blank lines at the end of a class map
    if len(names) != outputs:
        raise ValueError(
            f"Found {len(names)} class names for a model with {outputs} outputs; has the data set changed? "
            "Pass --labels with a text file of one name per output."
        )
    return names


def unused_label(index: int) -> str:
    return f"unused {index}"
