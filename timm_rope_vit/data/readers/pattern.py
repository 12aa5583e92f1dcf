"""Read labels, splits and groups from the files' paths, by the user's regular expression."""

import re
from collections.abc import Sequence
from pathlib import Path
from unicodedata import normalize

from .options import Log

_NAMES = ("label", "split", "group")


def read_pattern(
    pattern: str, source: Path, files: Sequence[Path], log: Log
) -> tuple[list[Path], dict[str, dict[Path, str]]]:
    """The files that stay, and what each named group captures from their paths below `source`.

    A pattern that only marks splits or groups need not match a file. Any other leaves out those that it does not.
    """
    try:
        expression = re.compile(normalize("NFC", pattern))
    except re.error as error:
        raise ValueError(f"`pattern` is no regular expression ({error}). Correct it.") from error
    if strangers := [name for name in expression.groupindex if name not in _NAMES]:
        raise ValueError(f"The groups of `pattern` may be named label, split and group, but not {strangers[0]}.")
    paths = {file: normalize("NFC", file.relative_to(source).as_posix()) for file in files}
    matches = {file: match for file, path in paths.items() if (match := expression.search(path))}
    captures = {name: {file: own[name] for file, own in matches.items() if own[name]} for name in expression.groupindex}
    if not matches or not all(captures.values()):
        what = next((f"its group {name}" for name, values in captures.items() if matches and not values), "it")
        raise ValueError(f"Correct `pattern`, since {what} matches none of the paths, such as {paths[files[0]]}.")
    if captures and "label" not in captures:
        return list(files), captures
    for file in (file for file in files if file not in matches):
        log.skip(file, "the pattern does not match it.")
    return list(matches), captures
