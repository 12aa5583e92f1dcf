"""Clean environments, whose packages are linked in from this one, so PyTorch is neither downloaded nor copied."""

import sys
from importlib.metadata import distribution

from packaging.requirements import Requirement
from support import run


def required_by(package, extras=(), seen=None):
    """The installed distributions that `package` needs, directly or not."""
    seen = set() if seen is None else seen
    for needed in map(Requirement, package.requires or ()):
        applies = not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in ("", *extras))
        if applies and (key := (needed.name, frozenset(needed.extras))) not in seen:
            seen.add(key)
            yield (found := distribution(needed.name))
            yield from required_by(found, needed.extras, seen)


def new_environment(folder):
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    return [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-compile"]


def link(env, packages):
    """Returns the environment's site-packages."""
    (site_packages,) = env.glob("lib/*/site-packages")
    for package in packages:
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site_packages / name).is_symlink():
                (site_packages / name).symlink_to(package.locate_file(name))
    return site_packages


def python_with(env, *names):
    """The interpreter of a new environment with these packages and what they need."""
    new_environment(env)
    link(env, [needed for package in map(distribution, names) for needed in (package, *required_by(package))])
    return env / "bin/python"
