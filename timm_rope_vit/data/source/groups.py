"""Find the columns and folder levels that tell which images share a patient, a lesion or a scene."""

import math
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from ...system.shell import join
from .reading import Reading, listed
from .sheets import MISSING_VALUES
from .structure import UNIT_WORDS, Folder, Tree, names_a_group
from .table import Table

_ID_WORDS = "id|uid|no|nr|number|code"
_MIN_GROUPS = 5  # fewer values are an attribute, such as a sex or a site
_NESTED_SHARE = 0.9


class _Verdict(Enum):
    NO = 0
    MAYBE = 1
    YES = 2


@dataclass
class _Candidate:
    heading: str  # empty for a folder level
    flag: str  # the one that chooses it
    verdict: _Verdict | None  # where the user gave one
    values: dict[Path, str] = field(default_factory=dict)


class Groups:
    """Takes every column and level that gave neither classes nor splits, and then chooses among them."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._candidates: dict[str, _Candidate] = {}
        self._chosen: dict[str, dict[Path, str]] = {}  # the images' values, by how the user is told of them
        self.conclusions: list[str] = []

    def add_columns(self, table: Table, images: Sequence[Path | None], used: Sequence[int]) -> None:
        """Columns of several tables are one if they share a heading."""
        verdicts = dict.fromkeys(map(table.find, self._reading.ignored_columns), _Verdict.NO)
        verdicts |= dict.fromkeys(map(table.find, self._reading.group_columns), _Verdict.YES)
        for column, heading in enumerate(table.headings):
            if column != table.file_column and column not in used:
                new = _Candidate(heading, join(["--group-column", heading]), verdicts.get(column))
                values = self._candidates.setdefault(f"the column {table.choices([column])}", new).values
                for row, image in zip(table.rows, images, strict=True):
                    if image and row[column].lower() not in MISSING_VALUES:
                        values[image] = row[column]

    def add_levels(self, tree: Tree, files: Sequence[Path], class_levels: Mapping[Folder, int]) -> None:
        for level in range(tree.shared_depth + 1, max(map(len, tree.sizes)) + 1):
            names = {folder: folder[level - 1] for folder in tree.sizes if len(folder) >= level}
            splits = self._reading.split_names.among(names.values())
            names = {at: name for at, name in names.items() if name not in splits and class_levels.get(at) != level}
            if names:
                values = {file: names[folder] for file in files if (folder := tree.folder_of(file)) in names}
                verdict = _Verdict.YES if level == self._reading.group_level else None
                self._candidates[f"the folders at level {level}"] = _Candidate(
                    "", f"--group-level {level}", verdict, values
                )

    def choose(self, labels: Mapping[Path, str]) -> None:
        """Stop if one may be the groups, and none evidently is."""
        doubts, unused = [], []
        for name, candidate in self._candidates.items():
            verdict = candidate.verdict or (_Verdict.NO if self._reading.no_groups else _judge(candidate, labels))
            distinct = sorted(set(candidate.values.values()))
            if verdict is _Verdict.YES:
                self._chosen[name] = candidate.values
                self.conclusions.append(f"Groups: {name}, with {len(distinct):,} values; each stays in one split.")
            elif distinct:
                unused.append(name)
            if verdict is _Verdict.MAYBE:
                doubts.append(f"{candidate.flag} if {listed(distinct)} are such")
        if doubts and not self._chosen:
            raise ValueError(
                "The images of one patient, lesion or scene must stay in one split. "
                f"Pass {'; or '.join(doubts)}; or --no-groups if the images are unrelated."
            )
        if unused:
            self.conclusions.append(f"Not used: {', '.join(unused)}.")

    def of(self, file: Path) -> tuple[str, ...]:
        """The groups that an image belongs to."""
        return tuple(sys.intern(f"{name}: {values[file]}") for name, values in self._chosen.items() if file in values)


def _judge(candidate: _Candidate, labels: Mapping[Path, str]) -> _Verdict:
    pairs = [(value, labels[file]) for file, value in candidate.values.items() if file in labels]
    distinct, combinations = {value for value, _ in pairs}, set(pairs)
    follows_the_class = 2 * len(pairs) > len(labels) and len(combinations) == len({label for _, label in pairs})
    repeats = len(set(candidate.values.values())) < len(candidate.values)
    if len(distinct) < 2 or follows_the_class or not repeats:
        return _Verdict.NO

    words = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", candidate.heading)).lower()
    is_many = len(distinct) >= _MIN_GROUPS
    if re.fullmatch(rf"({UNIT_WORDS}) ?({_ID_WORDS})", words) or (is_many and re.fullmatch(UNIT_WORDS, words)):
        return _Verdict.YES
    if all(map(names_a_group, distinct)):
        return _Verdict.YES
    if re.fullmatch(rf"{UNIT_WORDS}|(.* )?({_ID_WORDS})", words):
        return _Verdict.MAYBE
    # Where the images of a group share their class, a model can tell the class by recognising the group.
    is_nested = len(distinct) >= _NESTED_SHARE * len(combinations) and 2 * len(distinct) <= len(pairs)
    are_measurements = candidate.heading and all(re.fullmatch(r"-?[\d.,]+", value) for value in distinct)
    are_codes = all(re.search(r"\d", value) for value in distinct)
    are_names = not are_measurements and (are_codes or len(distinct) > math.sqrt(len(pairs)))
    return _Verdict.MAYBE if is_many and (is_nested or are_names) else _Verdict.NO
