"""What the user says of a source, and what reading it has to tell the user."""

import os
from collections import Counter
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

Several = Any  # one name or path, or a list of them; it becomes a tuple of strings


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """One field for each flag that `prepare` and `evaluate` share. A level counts folders below the source, from 1."""

    masks: Several = ()  # folders or files
    ignore: Several = ()  # values or colours in the masks that are unpainted
    background: str | int | None = None
    binary: bool = False
    labels: Several = ()  # tables
    encoding: str | None = None
    pattern: str | None = None
    class_level: int | None = None
    file_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    ignore_column: Several = ()
    train: Several = ()
    test: Several = ()
    ignore_names: bool = False
    group_column: Several = ()
    group_level: int | None = None
    no_groups: bool = False

    def __post_init__(self) -> None:
        for name in (own.name for own in fields(self) if own.default == ()):
            value = getattr(self, name)
            values = [value] if isinstance(value, str | int | os.PathLike) else value or ()
            object.__setattr__(self, name, tuple(map(str, values)))

    def given(self) -> list[str]:
        return [own.name for own in fields(self) if getattr(self, own.name) != own.default]

    def refuse(self, names: list[str], reason: str) -> None:
        if useless := [name for name in self.given() if name in names]:
            raise ValueError(f"{reason} Leave out `{useless[0]}`.")


@dataclass
class Log:
    conclusions: list[str] = field(default_factory=list)  # sentences on how the source was read
    skipped: list[tuple[str, str]] = field(default_factory=list)  # files and rows, each with the reason
    tables: set[Path] = field(default_factory=set)  # those that turned out to speak of the images

    def conclude(self, sentence: str) -> None:
        if sentence not in self.conclusions:
            self.conclusions.append(sentence)

    def skip(self, file: str | Path, reason: str) -> None:
        self.skipped.append((str(file), reason))

    def reasons(self) -> Counter[str]:
        return Counter(reason.partition(" (")[0].rstrip(".") for _, reason in self.skipped)
