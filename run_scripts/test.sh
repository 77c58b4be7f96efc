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
export OMP_NUM_THREADS=1
options=(-m "not slow" --numprocesses auto --maxprocesses 4 --dist worksteal)
pytest "${options[@]}" "$@"

# lmms-eval holds av and wandb at their oldest releases. It gets a layer over .venv, so that both ends are tested.
layer=$ROOT/.venv/benchmarks
if ! cmp -s pyproject.toml "$layer/installed"; then
  python -m venv "$layer"
  packages='import sysconfig; print(sysconfig.get_path("purelib"))'
  python -c "$packages" >"$("$layer/bin/python" -c "$packages")/base.pth"
  "$layer/bin/pip" install --editable ".[benchmarks]" >&2
  cp pyproject.toml "$layer/installed"
fi
"$layer/bin/python" -m pytest "${options[@]}" "$@" --with-lmms-eval || [ $? = 5 ] # 5: the arguments chose none of them
