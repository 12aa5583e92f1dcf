#!/usr/bin/env bash
# On a machine with a GPU: the CUDA tests, then the benchmark. Arguments go to the benchmark.
# It uses the Python on the PATH and installs nothing, so it also works without a network.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD"
python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch sees no CUDA device.")' || exit 1
python -m pytest -m cuda tests/ops tests/integration/test_cuda.py tests/conversion/test_speed_up_sam.py
status=$?
python scripts/benchmark --device cuda "$@" || exit
exit $status
