"""What the user says of a source whose folders and tables do not speak for themselves."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from .split_names import SplitNames


@dataclass(frozen=True)
class Reading:
    """One field for each of `prepare`'s flags. A level counts folders below the source, from 1."""

    masks: tuple[Path, ...] = ()  # folders or files; with these, `tables` name the masks' classes
    ignored_paints: tuple[str, ...] = ()
    tables: tuple[Path, ...] = ()
    class_level: int | None = None
    group_level: int | None = None
    file_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    group_columns: tuple[str, ...] = ()
    ignored_columns: tuple[str, ...] = ()
    no_groups: bool = False
    split_names: SplitNames = SplitNames()  # noqa: RUF009 (it is frozen)


def listed(names: Iterable[str]) -> str:
    """The first few, for a message."""
    names = list(names)
    return ", ".join(names[:5] if len(names) <= 5 else [*names[:5], "..."])
