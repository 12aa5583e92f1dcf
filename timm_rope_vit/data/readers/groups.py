"""Which images share a patient, a lesion or a scene: by a flag or an exact name, and otherwise the user is asked."""

import re
import sys
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ...system.wording import counted, listed
from .options import Log, SourceOptions

_UNITS = "patient|lesion|subject|scene|case|person|participant|specimen|slide|video|study|session|group"
_IDS = "id|uid|no|nr|number|code"
_ROBOFLOW_COPY = re.compile(r"(.+)_[a-z]{3,4}\.rf\.[0-9a-z]+", re.IGNORECASE)
_MIN_GROUPS = 5  # fewer values are an attribute, such as a sex or a site


class Candidate(NamedTuple):
    """A column, a level of folders or a part of the paths, which gave neither classes nor splits."""

    argument: str  # the one that chooses it
    is_chosen: bool
    heading: str
    values: dict[Path, str]


def names_a_group(name: str) -> bool:
    """As `patient_07` does."""
    return bool(re.fullmatch(rf"({_UNITS})[\W_]*\d+", name, re.IGNORECASE))


def heads_groups(heading: str) -> bool:
    """As `patient_id` does."""
    return bool(re.fullmatch(rf"({_UNITS}) ?({_IDS})", _words(heading)))


def choose_groups(
    candidates: Mapping[str, Candidate], labels: Mapping[Path, str], options: SourceOptions, log: Log
) -> dict[Path, list[str]]:
    """The groups of each image that has any. The candidates go by how the user is told of them."""
    groups: defaultdict[Path, list[str]] = defaultdict(list)
    doubts, unused = [], []
    for name, (argument, is_chosen, heading, values) in candidates.items():
        distinct = sorted(set(values.values()))
        may_be = not options.no_groups and 1 < len(distinct) < len(values) and not _follows_the_class(values, labels)
        is_many, is_unit = len(distinct) >= _MIN_GROUPS, re.fullmatch(_UNITS, _words(heading))
        if is_chosen or (
            may_be and (heads_groups(heading) or (is_many and is_unit) or all(map(names_a_group, distinct)))
        ):
            log.conclude(f"Groups: {name}, with {counted(len(distinct), 'value')}; each stays in one split.")
            for file, value in values.items():
                groups[file].append(sys.intern(f"{heading} {value}".strip()))
        elif distinct:
            unused.append(name)
            if may_be and (is_many or is_unit or re.search(rf"\b({_IDS})$", _words(heading))):
                doubts.append(f"{argument} if {listed(distinct)} are such")
    if doubts and not groups:
        raise ValueError(
            "The images of one patient, lesion or scene must stay in one split. "
            f"Pass {'; or '.join(doubts)}; or no_groups=True if the images are unrelated."
        )
    if unused:
        log.conclude(f"Not used: {', '.join(unused)}.")
    return groups


def roboflow_original(file: Path) -> tuple[str, ...]:
    """Roboflow saves each flipped or cropped copy of NAME.jpg as NAME_jpg.rf.HASH.jpg."""
    copy = _ROBOFLOW_COPY.fullmatch(file.stem)
    return (f"from {copy[1]}",) if copy else ()


def _follows_the_class(values: Mapping[Path, str], labels: Mapping[Path, str]) -> bool:
    """Whether each class has one value, as its number or its family does."""
    pairs = [(value, labels[file]) for file, value in values.items() if file in labels]
    return 2 * len(pairs) > len(labels) and len(set(pairs)) == len({label for _, label in pairs})


def _words(heading: str) -> str:
    return " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", heading)).lower()
