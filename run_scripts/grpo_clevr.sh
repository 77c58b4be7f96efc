#!/usr/bin/env bash
# GRPO for Qwen2-VL on CLEVR counting. Arguments are passed on as flags.
# Each GPU samples 64 completions at once, which takes it little longer than 16.
# Environment: MODEL, DATASET, NPROC_PER_NODE, OUTPUT_DIR, DEEPSPEED (empty for DDP), FSDP, REPORT_TO, MASTER_PORT.
set -euo pipefail
source "$(dirname "$0")/common.sh"

train_qwen \
  --dataset_name "${DATASET:-leonardPKU/clevr_cogen_a_train}" \
  --output_dir "${OUTPUT_DIR:-outputs/qwen2-vl-clevr}" \
  --run_name qwen2-vl-clevr \
  --per_device_train_batch_size 4 \
  --max_completion_length 512 \
  --num_train_epochs 2 \
  "$@"
