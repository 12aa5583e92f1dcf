"""The one shape of labelled data. Every reader makes these rows, and every task takes them."""

from typing import NamedTuple

SPLITS = ("train", "validation", "test")


class Row(NamedTuple):
    file: str  # a million of these take less than half the memory of as many `Path`s
    label: str | None = None
    masks: tuple[str, ...] = ()  # several if each object has a file of its own
    split: str | None = None
    groups: tuple[str, ...] = ()  # such as its patient; rows that share any stay in one split
    original: str | None = None  # the user's own file, if `file` is its prepared copy

    @property
    def name(self) -> str:
        """For a report or a message."""
        return self.original or self.file

    @property
    def is_labelled(self) -> bool:
        """Only a test image may be unlabelled. It still keeps its duplicates out of training."""
        return self.label is not None or bool(self.masks)

    @property
    def group(self) -> str:
        """An image without one is a group by itself."""
        return min(self.groups, default=self.file)
