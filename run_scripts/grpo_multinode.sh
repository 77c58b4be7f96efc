#!/usr/bin/env bash
# One node of a run on several. Start it on each, with the same output folder on a file system that they share:
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=first-node bash run_scripts/grpo_multinode.sh
# RECIPE is clevr (the default), geoqa or lora. That script's variables and arguments apply.
set -euo pipefail
for name in NNODES NODE_RANK MASTER_ADDR; do
  if [ -z "${!name:-}" ]; then
    echo "error: set $name. See the top of $0." >&2
    exit 2
  fi
done
exec bash "$(dirname "$0")/grpo_${RECIPE:-clevr}.sh" "$@"
