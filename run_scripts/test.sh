#!/usr/bin/env bash
# Installs into .venv, then lints, type-checks and tests. Arguments go to pytest: `-m slow` runs the slow tier.
set -euo pipefail
source "$(dirname "$0")/common.sh"
cd "$ROOT"
install_project dev,deepspeed,bitsandbytes

ruff check .
ruff format --check .
mypy
lint-imports --no-cache
# The models are tiny, so a process for each core does more than a thread for each.
OMP_NUM_THREADS=1 pytest -m "not slow" --numprocesses auto --maxprocesses 4 --dist worksteal "$@"
