"""Which split a name speaks of: exactly, or only perhaps."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from unicodedata import normalize

from ..rows import SPLITS
from .options import SourceOptions

_WORDS = {
    "train": "trainval|train",
    "validation": "validation|validate|valid|val|dev",
    "test": "tests?|hold[ _-]?out|held[ _-]?out",
    "eval": "evaluation|eval",  # either of the last two, by what lies beside it
}
_ENDINGS = "(ing)?([ _-]?(set|data|dataset|images?|imgs|masks?|labels?|annot))?"
_NNUNET = {"imagesTr": "train", "labelsTr": "train", "imagesTs": "test", "labelsTs": "test"}


class SplitNames:
    """The conventional names of splits, and those that the user gave."""

    def __init__(self, options: SourceOptions) -> None:
        def bare(names: Iterable[str]) -> list[str]:  # a folder or a table may be given by its path
            return [Path(name).name or name for name in names]

        self.given = dict.fromkeys(bare(options.train), "train") | dict.fromkeys(bare(options.test), "test")
        self.unused = dict(self.given)

    def among(self, names: Iterable[str]) -> dict[str, str]:
        """The split of each of these siblings that has one: by a flag, by its whole name, or as one of a series.

        `seg_train` and `seg_test` are a series, since they differ in nothing else.
        """
        names = list(names)
        series: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for name in names:
            if found := _word_in(name):
                series[found[1]][name] = found[0]
        splits = {name: _NNUNET[name] for name in names if name in _NNUNET}
        for rest, members in series.items():
            if not rest or len(set(members.values())) > 1:
                splits |= members
        kinds = set(splits.values())
        for_eval = "validation" if "test" in kinds and "validation" not in kinds else "test"
        splits = {name: for_eval if split == "eval" else split for name, split in splits.items()}
        return self._with_flags(splits, names)

    def _with_flags(self, splits: dict[str, str], names: list[str]) -> dict[str, str]:
        """Beside what the user chose for training, the rest is held out. It is for testing, unless a test is named."""
        given = {name: self.given[name] for name in names if name in self.given}
        self.unused = {name: split for name, split in self.unused.items() if name not in given}
        if "train" not in given.values():
            return splits | given
        rest = "validation" if "test" in self.given.values() else "test"
        return {name: rest if splits.get(name, "train") == "train" else splits[name] for name in names} | given

    def check_all_used(self) -> None:
        for name, split in self.unused.items():
            raise ValueError(
                f"`{split}` takes a folder, a table or a value that marks a split, but none is called {name}."
            )


def split_named(name: str) -> str | None:
    """The split that this whole name stands for, as `TrainingSet`, `val2017` and `test_07` do."""
    found = _word_in(name)
    return split_mentioned(name) if found and not found[1] else None


def split_mentioned(name: str) -> str | None:
    """The split of which this name holds a word, as `covid_test` does. That is only evidence."""
    found = _word_in(name)
    return found and ("test" if found[0] == "eval" else found[0])


def strictest(marks: Iterable[str | None]) -> str | None:
    """An image with several marks is held out as far as any of them asks."""
    return max(filter(None, marks), key=SPLITS.index, default=None)


@lru_cache(maxsize=4096)
def _word_in(name: str) -> tuple[str, str] | None:
    """The split, and the letters that the name has besides."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", normalize("NFKC", name)).lower()
    patterns = {split: rf"(?<![a-z])({stems}){_ENDINGS}(?![a-z])" for split, stems in _WORDS.items()}
    found = [split for split, pattern in patterns.items() if re.search(pattern, words)]
    if not found or {"train", "test"} <= set(found):  # as in train_test_split
        return None
    split = "test" if "test" in found else found[0]
    return split, re.sub(r"[\W\d_]", "", re.sub(patterns[split], "", words))
