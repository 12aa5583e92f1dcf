"""Which split a folder, a table or a cell speaks of."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from unicodedata import normalize

SPLITS = ("train", "validation", "test")
_WORDS = {
    "train": "train|trainval",
    "validation": "val|valid|validate|validation|dev",
    "test": "tests?|hold[ _-]?out|held[ _-]?out",
    "eval": "eval|evaluation",  # either of the last two, by what lies beside it
}


@dataclass(frozen=True)
class SplitNames:
    """Names that the user gave to splits, beside those whose words say it."""

    train: tuple[str, ...] = ()
    test: tuple[str, ...] = ()

    def among(self, names: Iterable[str]) -> dict[str, str]:
        """The split of each of these sibling folders or values that names one."""
        names = list(names)
        splits = {name: split for name in names if (split := _word_in(name))}
        if trained := [name for name in self.train if name in names]:
            splits = {name: split for name, split in splits.items() if split != "train"}
            splits |= dict.fromkeys(trained, "train")
        splits |= {name: "test" for name in self.test if name in names}
        kinds = set(splits.values())
        for_eval = "validation" if "test" in kinds and "validation" not in kinds else "test"
        return {name: for_eval if split == "eval" else split for name, split in splits.items()}

    def of_the_rest(self, splits: Iterable[str]) -> str:
        """What a split with an unknown name is, beside these. It may hold test images unless the user named those."""
        if "train" not in splits:
            return "train"
        return "validation" if self.train and self.test else "test"


def split_named(name: str) -> str | None:
    """The split that a name such as `seg_train`, `TrainingSet` or `val2017` speaks of."""
    word = _word_in(name)
    return "test" if word == "eval" else word


def strictest(marks: Iterable[str | None]) -> str | None:
    """An image with several marks is held out as far as any of them asks."""
    return max(filter(None, marks), key=SPLITS.index, default=None)


@lru_cache(maxsize=4096)
def _word_in(name: str) -> str | None:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", normalize("NFKC", name)).lower()
    found = [
        split
        for split, stems in _WORDS.items()
        if re.search(rf"(?<![a-z])({stems})(ing)?(set|data|dataset|images)?(?![a-z])", words)
    ]
    if "train" in found and "test" in found:  # as in train_test_split
        return None
    return "test" if "test" in found else next(iter(found), None)
