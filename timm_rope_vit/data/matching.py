"""Match the names of class folders to a model's outputs, wherever exactly one output fits."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from timm.data import ImageNetInfo

from .labels import SEPARATOR, class_name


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
