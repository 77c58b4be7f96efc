#!/usr/bin/env bash
# The GPU checks and the benchmark, at Qwen2-VL-2B's size with random weights. It installs and downloads nothing.
# Arguments go to benchmarks.gpu.
set -euo pipefail
source "$(dirname "$0")/common.sh"
use_project
cd "$ROOT"
export PYTHONPATH=$ROOT/src${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1 CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES-0}

python3 -m benchmarks.gpu "$@"

if python3 -c "import open_r1.trainer, hypothesis, pytest" 2>/dev/null; then
  python3 -m pytest tests/test_gpu.py
  python3 -m benchmarks.step --real_size --rounds 1 --steps 3
else
  echo "The trainer's GPU tests and the comparison with stock TRL are left out. They need: pip install -e '.[dev]'" >&2
fi
