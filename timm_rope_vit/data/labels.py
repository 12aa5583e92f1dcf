"""Class names: their spelling, their order among a model's outputs, and which output a folder's name means."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from unicodedata import normalize

from timm.data import ImageNetInfo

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
            "Pass `labels` with a text file of one name per output."
        )
    return names


def unused_label(index: int) -> str:
    return f"unused {index}"


def match_classes(folders: Iterable[str], names: Sequence[str]) -> dict[str, int]:
    """Folder name -> output. A folder that fits no output, or several, is left out.

    A folder fits by the whole name, by one of the names of a class that has several, or as an ImageNet WordNet id.
    """
    names = list(map(class_name, names))
    folders = list(folders)
    outputs: dict[str, list[int]] = {}
    for output, name in enumerate(names):
        outputs.setdefault(name, []).append(output)
    if any(re.fullmatch(r"n\d{8}", folder) and folder not in outputs for folder in folders):
        outputs = _imagenet_outputs(names, outputs) | outputs

    matches = {}
    for folder in folders:
        key = class_name(folder)
        listed = f"{SEPARATOR}{key}{SEPARATOR}"
        fits = outputs.get(key) or [i for i, name in enumerate(names) if listed in f"{SEPARATOR}{name}{SEPARATOR}"]
        if len(fits) == 1:
            matches[folder] = fits[0]
    return matches


def _imagenet_outputs(names: Sequence[str], outputs: dict[str, list[int]]) -> dict[str, list[int]]:
    """WordNet id -> outputs, for a model that names ImageNet's classes in words.

    Two of them are "crane", so words alone cannot place every id. Position can, if all 1,000 are in order.
    """
    info = ImageNetInfo()
    words = {synset: info.label_name_to_description(synset) for synset in info.label_names()}
    first_words = [description.split(",")[0].lower() for description in words.values()]
    if len(names) == len(words) and all(map(str.startswith, map(str.lower, names), first_words)):
        return {synset: [output] for output, synset in enumerate(words)}
    uses = Counter(words.values())
    return {synset: outputs.get(description, []) for synset, description in words.items() if uses[description] == 1}
