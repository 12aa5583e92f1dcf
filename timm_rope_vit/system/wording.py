"""Lists and numbers in a sentence, and a line of progress."""

import sys
from collections.abc import Iterable

_MOST_LISTED = 5


def announce(message: str) -> None:
    """Progress, for a terminal and a log alike."""
    print(message, file=sys.stderr, flush=True)


def listed(names: Iterable[object]) -> str:
    """The first few."""
    texts = list(map(str, names))
    return ", ".join(texts if len(texts) <= _MOST_LISTED else [*texts[:_MOST_LISTED], "..."])


def counted(count: int, noun: str) -> str:
    """Such as "1 image" and "1,200 classes"."""
    ending = "" if count == 1 else "es" if noun.endswith(("s", "ch")) else "s"
    return f"{count:,} {noun}{ending}"
