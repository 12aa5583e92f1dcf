#!/usr/bin/env bash
# On a machine with a GPU: the CUDA tests and the benchmark, in pieces of under ten minutes, the most telling first.
# Usage: scripts/gpu.sh [--list | PIECE...]. Each piece writes to $RESULTS/PIECE.txt as it goes.
# It uses the Python on the PATH and installs nothing. Libraries that were brought along can be on PYTHONPATH.
# The first piece and the benchmark need only timm and einops. The tests need the test extra.
set -uo pipefail

pieces=(headline models speed kernels large graphs commands compiled growth)
limit_seconds=570

root=$(cd "$(dirname "$0")/.." && pwd)
results=${RESULTS:-$root/output/gpu}
export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1

limited() { timeout --signal=INT --kill-after=20 "$limit_seconds" python "$@"; }  # on INT, pytest still reports
tests() { limited -m pytest -m cuda --verbose --tb=short --continue-on-collection-errors "$@"; }
benchmark() { limited "$root/benchmark" --device cuda --only "$1"; }

run_piece() {
  local models=$root/tests/integration/test_cuda.py
  case $1 in
    headline) limit_seconds=280 limited "$root/benchmark/headline.py" ;;
    models) tests "$models" -k "every_design or real_widths or masked_windows" ;;
    speed) benchmark '^time.*batch 128(?!.*compiled)' ;;
    kernels) tests "$root/tests/ops" ;;
    large) benchmark '^(time|memory)(?!.*batch 128)' ;;
    graphs) tests "$models" -k "volumes or second_derivatives or cuda_graph or inductor" ;;
    commands) tests "$models" "$root"/tests/*/test_speed_up_sam.py -k "commands or distilling or speed_up_sam" ;;
    compiled) benchmark compiled ;;
    growth) benchmark growth ;;
  esac
}

if [[ ${1:-} == --list ]]; then
  printf '%s\n' "${pieces[@]}"
  exit
fi
for piece in "$@"; do
  [[ " ${pieces[*]} " == *" $piece "* ]] || { echo "There is no piece '$piece'. Choose from: ${pieces[*]}." >&2; exit 2; }
done
(($#)) || set -- "${pieces[@]}"

mkdir -p "$results"
python -c '
import timm, torch, timm_rope_vit
print("torch", torch.__version__, "timm", timm.__version__, "cuDNN", torch.backends.cudnn.version())
print(torch.cuda.get_device_name())' 2>&1 | tee "$results/machine.txt" || exit

status=0
for piece in "$@"; do
  run_piece "$piece" 2>&1 | tee "$results/$piece.txt"
  code=$?
  echo "$piece ended with status $code." | tee -a "$results/$piece.txt"
  ((code == 0)) || status=1
done
exit $status
