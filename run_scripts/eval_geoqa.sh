#!/usr/bin/env bash
# Scores a checkpoint on R1-V's GeoQA geometry questions. Arguments are passed on as flags.
# Environment: MODEL, DATASET (R1-V's prompt file), IMAGE_FOLDER, NPROC_PER_NODE, OUTPUT_DIR, MASTER_PORT.
set -euo pipefail
source "$(dirname "$0")/common.sh"

evaluate_on "${DATASET:-R1-V/src/eval/prompts/geoqa_test_prompts.jsonl}" geoqa --max_completion_length 1024 "$@"
