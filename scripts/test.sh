#!/usr/bin/env bash
# Run the tests in the project's environment. Arguments go to pytest: `-m ci`, `-m slow`, `-m cuda`, a path.
set -euo pipefail
source "$(dirname "$0")/env.sh"
use_env test

# timm's own model tests come with its source distribution, not with its wheel.
version=$(python -c 'from importlib.metadata import version; print(version("timm"))')
export TIMM_SDIST="$PWD/.venv/timm-$version"
if [ ! -d "$TIMM_SDIST" ]; then
  python -m pip download --quiet --no-deps --no-binary timm --dest .venv "timm==$version"
  tar -xzf "$TIMM_SDIST.tar.gz" -C .venv "timm-$version/tests"
fi
exec python -m pytest "$@"
