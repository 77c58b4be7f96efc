#!/usr/bin/env bash
# DPO for Qwen2-VL on RLAIF-V's pairs. Arguments are passed on as flags.
# Environment: MODEL, DATASET, NPROC_PER_NODE, OUTPUT_DIR, DEEPSPEED (empty for DDP), FSDP, REPORT_TO, MASTER_PORT.
set -euo pipefail
source "$(dirname "$0")/common.sh"

launch_qwen dpo.py \
  --dataset_name "${DATASET:-HuggingFaceH4/rlaif-v_formatted}" \
  --output_dir "${OUTPUT_DIR:-outputs/qwen2-vl-dpo}" \
  --run_name qwen2-vl-dpo \
  --question_template "{question}" \
  --per_device_train_batch_size 4 \
  --learning_rate 5e-7 \
  --beta 0.1 \
  --num_train_epochs 1 \
  "$@"
