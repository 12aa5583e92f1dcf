"""Which images a model was trained or tuned on, as short hashes of their pixels.

The list stays in the local folder. It shows anyone who has a photo whether that was used, so `push` leaves it out.
"""

from collections.abc import Collection
from pathlib import Path

SEEN_IMAGES = "seen_images.txt"


def read_seen_images(source: str) -> frozenset[str]:
    """Empty unless the source is a folder that has the list."""
    file = Path(source.removeprefix("local-dir:"), SEEN_IMAGES)
    return frozenset(file.read_text(encoding="utf-8-sig").split() if file.is_file() else ())


def write_seen_images(folder: Path, ids: Collection[str]) -> None:
    if ids:
        (folder / SEEN_IMAGES).write_text("".join(f"{image}\n" for image in sorted(ids)), encoding="utf-8")
