"""The one way to write: a result appears whole, or the earlier one stays.

The work happens in a scratch folder beside the result, whose fixed name lets a later run find it:

    .NAME.partial/draft/      the new entries; once this is empty, the write has succeeded
    .NAME.partial/previous/   the earlier entries, while they are being replaced
    .NAME.partial/names       the names of the new entries, so that those already in place can be taken back
    .NAME.partial/lock        held by the writer; the system releases it if the writer is killed
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout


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
