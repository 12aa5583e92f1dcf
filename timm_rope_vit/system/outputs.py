"""The one rule for replacing files: a command replaces only what it wrote itself, if nobody has changed it since.

Each folder that gets a result holds a hidden ledger. Its lines give a file's kind, name and digest.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path

from .staging import recover, staged

LEDGER = ".timm-rope-vit-files"
_LITTER = (LEDGER, ".DS_Store", "Thumbs.db", "desktop.ini")  # the rest is what a file manager leaves in a folder

Ledger = dict[tuple[str, str], set[str]]  # kind and name -> each digest that was written there


class Outputs:
    """The files or the folder of one result. Check each place before the work, and then write it.

    Args:
        kind: What the result is, such as "a model". One kind never replaces another.
        inputs: The files that the command reads.
        is_spare: Tells further files whose loss would lose nothing.
    """

    def __init__(
        self,
        kind: str,
        overwrite: bool,
        inputs: Iterable[str | Path] = (),
        is_spare: Callable[[Path], bool] = lambda file: False,
    ) -> None:
        self.kind, self.overwrite, self.inputs, self.is_spare = kind, overwrite, list(inputs), is_spare
        self._ledger_in = cache(read_ledger)

    def file(self, file: str | os.PathLike[str], suffix: str = "") -> Path:
        """The checked place for one file. It gets `suffix` if it has none."""
        file = Path(file)
        file = file if file.suffix or file.exists() else file.with_suffix(suffix)
        recover(file)
        if file.exists():
            real = file.resolve()
            if not file.is_file():
                raise FileExistsError(f"{file} is not a file. Give a file's name, such as result{suffix}.")
            self._check_is_own(file, real.name, self._ledger_in(real.parent))
            self._check_may_overwrite(file)
        return file

    def folder(self, folder: str | os.PathLike[str]) -> Path:
        """The checked place for a folder, which is replaced whole."""
        folder = Path(folder)
        if Path.cwd().resolve().is_relative_to(folder.resolve()):
            raise FileExistsError(
                f"{folder} is the working directory or holds it, and would be replaced. Name a new folder inside it."
            )
        recover(folder)
        if folder.exists() and not folder.is_dir():
            raise FileExistsError(f"{folder} is something other than {self.kind}. Choose a new folder.")
        ledger, files = read_ledger(folder), _files_in(folder)
        for name, file in files.items():
            self._check_is_own(file, name, ledger)
        if files:
            self._check_may_overwrite(folder)
        return folder

    @contextmanager
    def writing(self, target: Path, *siblings: Path) -> Iterator[Path]:
        """As `staged`, for checked places."""
        with staged(target, *siblings) as draft:
            yield draft
            if draft.is_dir():
                self._record(draft, _files_in(draft))
                self.folder(target)  # a long run leaves time for files to arrive
            else:  # before the move, so that after a kill both versions are known
                self._record(target.parent if siblings else target.resolve().parent, _files_in(draft.parent))

    @cached_property
    def _real_inputs(self) -> set[str]:
        return set(map(os.path.realpath, self.inputs))

    def _check_is_own(self, file: Path, name: str, ledger: Ledger) -> None:
        if os.path.realpath(file) in self._real_inputs:
            raise FileExistsError(f"{file} is an input of this command, and would be replaced. Choose another place.")
        if self.is_spare(file):
            return
        remedy = "so it is not replaced. Move it away, or choose another place."
        digests = ledger.get((self.kind, name))
        if not digests or not file.is_file():
            raise FileExistsError(f"{file} is something other than what this version wrote as {self.kind}, {remedy}")
        if file.stat().st_nlink == 1 and digest_of(file) not in digests:  # a hard link's content lives on elsewhere
            raise FileExistsError(f"{file} has changed since it was written, {remedy}")

    def _check_may_overwrite(self, place: Path) -> None:
        if not self.overwrite:
            raise FileExistsError(f"{place} already holds {self.kind}. Choose another place, or pass overwrite=True.")

    def _record(self, folder: Path, files: dict[str, Path]) -> None:
        lines = [json.dumps([self.kind, name, digest_of(file)]) + "\n" for name, file in files.items()]
        with (folder / LEDGER).open("a") as ledger:
            ledger.write("".join(lines))


def read_ledger(folder: Path) -> Ledger:
    ledger: Ledger = {}
    for line in (folder / LEDGER).read_bytes().splitlines() if (folder / LEDGER).is_file() else ():
        with suppress(ValueError):  # a full disk may have cut a line short
            kind, name, digest = json.loads(line)
            ledger.setdefault((kind, name), set()).add(digest)
    return ledger


def digest_of(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()[:16]


def _files_in(folder: Path) -> dict[str, Path]:
    paths = (path for path in sorted(folder.rglob("*")) if path.is_symlink() or not path.is_dir())
    return {path.relative_to(folder).as_posix(): path for path in paths if path.name not in _LITTER}
