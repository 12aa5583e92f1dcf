"""The files that `predict` writes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..data.images import ImageSource
from ..system.outputs import Outputs
from ..system.spreadsheets import write_csv


class Destination:
    """A task reserves every place before it predicts anything. Subfolders of the photos are repeated in `out`.

    Args:
        folders: Those in which the images were found.
    """

    def __init__(
        self,
        outputs: Outputs,
        images: Sequence[ImageSource],
        folders: Sequence[Path],
        out: Path | None,
        csv: Path | None,
    ) -> None:
        if out and out.exists() and not out.is_dir():
            raise FileExistsError(f"{out} is a file. Give `out` a folder, which gets files for each image.")
        self.outputs, self.images, self.folders, self.out = outputs, images, folders, out
        self.files: list[list[Path]] = []
        self.owners: dict[str, str] = {}
        self.csv = self._reserve(csv, "`csv`", ".csv") if csv else None

    def reserve_files(self, endings: Callable[[ImageSource], Sequence[str]]) -> None:
        """For each image, its name with each of these endings. One in memory is named by its number."""
        if self.out is None:
            return
        for index, image in enumerate(self.images):
            name = image if isinstance(image, str) else str(index)
            place = self.out / self._below_its_folder(Path(name))
            self.files.append([self._reserve(place.with_name(place.stem + end), name) for end in endings(image)])

    def reserve_table(self, name: str) -> Path:
        assert self.out is not None
        return self._reserve(self.out / name, name)

    @contextmanager
    def writing(self, index: int) -> Iterator[list[Path]]:
        """Where to write an image's files, which then appear together."""
        with self.outputs.writing(*self.files[index]) as draft:
            yield [draft.with_name(file.name) for file in self.files[index]]

    def write_table(self, file: Path | None, headings: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
        if file:
            with self.outputs.writing(file) as draft:
                write_csv(draft, headings, rows)

    def _reserve(self, file: Path, owner: str, suffix: str = "") -> Path:
        file = self.outputs.file(file, suffix)
        if (first := self.owners.setdefault(str(file.absolute()).casefold(), owner)) != owner:
            raise ValueError(f"{first} and {owner} would both become {file}. Rename one of them.")
        return file

    def _below_its_folder(self, photo: Path) -> Path:
        paths = (photo.relative_to(folder) for folder in self.folders if photo.is_relative_to(folder))
        return next((path for path in paths if ".." not in path.parts), Path(photo.name))
