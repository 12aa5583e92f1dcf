# Sourced by the other scripts: `use_env EXTRAS` makes .venv if needed and puts it on the PATH.
# It installs again only when pyproject.toml or the extras change, so later runs need no network.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

use_env() {
  [ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
  export PATH="$PWD/.venv/bin:$PATH"
  local stamp=".venv/installed-$1"
  if ! cmp -s pyproject.toml "$stamp"; then
    echo "Installing timm-rope-vit[$1] into .venv; the first time, PyTorch takes a few minutes." >&2
    python -m pip install --quiet --editable ".[$1]"
    cp pyproject.toml "$stamp"
  fi
}
