"""Write a command for the user's shell."""

import os
from collections.abc import Iterable

import oslex


def join(words: Iterable[object]) -> str:
    """One line in which each word stays one argument: for cmd.exe on Windows, and for a POSIX shell elsewhere."""
    return oslex.join([str(word) for word in words])


def path_under(variable: str, name: str) -> str:
    """The file `name` in the folder that an environment variable holds."""
    return f'"%{variable}%\\{name}"' if os.name == "nt" else f'"${variable}/{name}"'
