"""The one way to write: a result appears whole, or the earlier one stays.

The work happens in a scratch folder beside the result, whose fixed name lets a later run find it:

    .NAME.partial/draft/      the new entries; once this is empty, the write has succeeded
    .NAME.partial/previous/   the earlier entries, while they are being replaced
    .NAME.partial/names       the names of the new entries, so that those already in place can be taken back
    .NAME.partial/lock        held by the writer; the system releases it if the writer is killed
"""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")  # what a file manager leaves in a folder that it shows


def check_replaceable(folder: Path, result: str, is_own: Callable[[str], bool], overwrite: bool) -> None:
    """Refuse a place where writing would destroy anything but, if asked, an earlier `result`.

    `is_own` says of a path below the folder whether an earlier write made it.
    """
    if Path.cwd().resolve().is_relative_to(folder.resolve()):
        raise FileExistsError(
            f"{folder} is the working directory or holds it, and would be replaced. Name a new folder inside it."
        )
    recover(folder)
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is something other than {result}. Choose a new folder.")
    is_empty = True
    for path in folder.rglob("*"):
        if (path.is_symlink() or not path.is_dir()) and path.name not in _LITTER:
            is_empty = False
            if not is_own(path.relative_to(folder).as_posix()):
                raise FileExistsError(
                    f"{folder} holds something other than {result}, such as {path}. Move it, or choose a new folder."
                )
    if not is_empty and not overwrite:
        raise FileExistsError(f"{folder} already holds {result}. Choose a new folder, or pass --overwrite.")


class Inputs:
    """The files that a command reads, under whatever name or link."""

    def __init__(self, files: Iterable[str | Path]) -> None:
        self._identities = {self._identity(Path(file)) for file in files} - {None}

    def __contains__(self, file: Path) -> bool:
        return self._identity(file) in self._identities

    @staticmethod
    def _identity(file: Path) -> tuple[int, int] | None:
        try:
            status = file.stat()
        except OSError:
            return None
        return status.st_dev, status.st_ino


def new_file(file: Path, suffix: str, overwrite: bool, inputs: Inputs) -> Path:
    """The place for a result that is one file. It gets `suffix` if it has none."""
    file = file if file.suffix or file.exists() else file.with_suffix(suffix)
    recover(file)
    if file.exists() and not file.is_file():
        raise FileExistsError(f"{file} is not a file. Give a file's name, such as result{suffix}.")
    if file in inputs:
        raise FileExistsError(f"{file} is an input of this command, and would be replaced. Choose another --out.")
    if file.exists() and not overwrite:
        raise FileExistsError(f"{file} exists. Choose another name, or pass --overwrite.")
    return file


@contextmanager
def staged(target: Path, *siblings: Path) -> Iterator[Path]:
    """Give the path at which to write the file or folder `target`, and move it into place if the block succeeds.

    `siblings` lie in the same folder, are written beside that path under their own names, and move with it.
    One that is not written loses its earlier version, which would no longer belong.
    """
    target = target.absolute() if siblings else target.resolve()  # a link's target is what the user means
    with _scratch(target) as scratch:
        draft, previous = scratch / "draft", scratch / "previous"
        draft.mkdir()
        yield draft / target.name
        names = [path.name for path in (*siblings, target)]
        written = [name for name in names if name == target.name or (draft / name).exists()]
        (scratch / "names").write_text(json.dumps(written))
        previous.mkdir()
        for earlier in filter(Path.exists, map(target.with_name, names)):
            if not (earlier.is_dir() if (draft / earlier.name).is_dir() else earlier.is_file()):
                raise FileExistsError(f"{earlier} is no earlier result, so it was not replaced. Choose another place.")
            earlier.rename(previous / earlier.name)
        for name in written:
            (draft / name).rename(target.with_name(name))


def recover(target: Path) -> None:
    """Undo a write to `target` that was killed, and clear its scratch. A running one is left alone."""
    target = target.resolve()
    if _scratch_of(target).is_dir():
        with suppress(BlockingIOError), _scratch(target):
            pass


def _scratch_of(target: Path) -> Path:
    return target.parent / f".{target.name}.partial"


@contextmanager
def _scratch(target: Path) -> Iterator[Path]:
    scratch = _scratch_of(target)
    scratch.mkdir(parents=True, exist_ok=True)
    lock = FileLock(scratch / "lock", timeout=0)
    try:
        lock.acquire()
    except Timeout as error:
        raise BlockingIOError(f"Another process is writing {target}. Wait for it, or choose another place.") from error
    try:
        _settle(scratch)
        try:
            yield scratch
        finally:
            _settle(scratch)
    finally:
        lock.release()
        with suppress(OSError):  # the next writer may already have moved in
            (scratch / "lock").unlink(missing_ok=True)
            scratch.rmdir()


def _settle(scratch: Path) -> None:
    """Put the earlier entries back unless every new one is in place, then empty the scratch."""
    draft, previous, names = scratch / "draft", scratch / "previous", scratch / "names"
    if previous.is_dir() and draft.is_dir() and any(draft.iterdir()):
        for name in json.loads(names.read_text()) if names.exists() else ():
            if not (draft / name).exists():
                (scratch.parent / name).rename(draft / name)
        for entry in list(previous.iterdir()):
            entry.replace(scratch.parent / entry.name)
    for folder in (previous, draft):
        if folder.is_dir():
            shutil.rmtree(folder)
    if names.exists():
        names.unlink()
