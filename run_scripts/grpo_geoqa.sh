#!/usr/bin/env bash
# GRPO for Qwen2-VL on GeoQA geometry. Arguments are passed on as flags.
# Environment: MODEL, DATASET, NPROC_PER_NODE, OUTPUT_DIR, DEEPSPEED (empty for DDP), FSDP, REPORT_TO, MASTER_PORT.
set -euo pipefail
source "$(dirname "$0")/common.sh"

train_qwen \
  --dataset_name "${DATASET:-leonardPKU/GEOQA_R1V_Train_8K}" \
  --output_dir "${OUTPUT_DIR:-outputs/qwen2-vl-geoqa}" \
  --run_name qwen2-vl-geoqa \
  --max_completion_length 1024 \
  --num_train_epochs 1 \
  "$@"
