import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..data.prepare import Written, write_dataset
from ..data.readers.options import SourceOptions
from ..runs.start import Step, check_start, next_steps


@dataclass(frozen=True)
class Prepared(Written):
    folder: Path
    next_steps: list[Step]

    def __fspath__(self) -> str:
        return str(self.folder)


def prepare(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    model: str | None = None,
    validation: float | None = None,
    seed: int = 0,
    overwrite: bool = False,
    **options: Any,
) -> Prepared:
    """Turn photos with class folders, a table of labels or masks into a data set for `fit` and timm's train.py.

    Args:
        source: A folder of images, as it was downloaded, or a manifest. It is only read.
        out: The folder to write.
        model: The backbone that the next steps are to name.
        validation: The share to hold out of each class that has no validation images.
        seed: Decides the split.
        overwrite: Replace an earlier result, whose images keep their splits.
        **options: How to read the source, under the names of the command's flags, such as `masks` or `pattern`.
    """
    if model:
        check_start(model)
    written = write_dataset(Path(source), Path(out), SourceOptions(**options), validation, seed, overwrite)
    return Prepared(**vars(written), folder=Path(out), next_steps=next_steps(model, written.dataset, Path(out)))
