#!/usr/bin/env bash
# Run scripts/demo.py in the project's environment.
set -euo pipefail
source "$(dirname "$0")/env.sh"
use_env plot
exec python scripts/demo.py "$@"
