#!/usr/bin/env bash
# The GPU checks and benchmarks, at real models' sizes with random weights. It installs and downloads nothing.
# Environment: PARTS, to run only some of "checks timing tests trl-2 trl-16 tail easyr1". Arguments go to benchmarks.gpu.
set -euo pipefail
source "$(dirname "$0")/common.sh"
use_project
use_first_gpu
cd "$ROOT"
export PYTHONPATH=$ROOT/src${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1

parts=${PARTS:-checks timing tests trl-2 trl-16 tail easyr1}
for part in $parts; do
  if ! [[ $part =~ ^(checks|timing|tests|tail|easyr1|trl-[1-9][0-9]*)$ ]]; then
    echo "error: PARTS cannot hold $part. Use checks, timing, tests, tail, easyr1, or trl-N for N prompts in a step." >&2
    exit 2
  fi
done
# Without a GPU the tests would skip, and the comparison would run at this size on the CPU.
python3 -m benchmarks.gpu --skip_checks --workloads
if [ -z "${PARTS:-}" ] && ! python3 -c "import open_r1.trainer, hypothesis, pytest" 2>/dev/null; then
  echo "The trainer's GPU tests and the comparisons are left out. They need: pip install -e '.[dev]'" >&2
  parts="checks timing"
fi

with_vllm=$(python3 -c "import vllm" >/dev/null 2>&1 && echo trl-vllm || true)
failed=()
for part in $parts; do
  echo "== $part" >&2
  case $part in
    checks) python3 -m benchmarks.gpu "$@" --workloads ;;
    timing) python3 -m benchmarks.gpu "$@" --skip_checks ;;
    tests) python3 -m pytest tests/gpu ;;
    tail) python3 -m benchmarks.sampling --model 3b --workloads tail tail-16 ;;
    easyr1) python3 -m benchmarks.sampling --model 7b --workloads easyr1 --rounds 1 ;;
    trl-*)
      python3 -m benchmarks.step --real_size --workloads clevr geoqa --sides trl $with_vllm ours --prompts "${part#trl-}" \
        --rounds 1 --steps 3 --seconds 20
      ;;
  esac || failed+=("$part")
done
if [ ${#failed[@]} -gt 0 ]; then
  echo "error: these parts failed: ${failed[*]}" >&2
  exit 1
fi
