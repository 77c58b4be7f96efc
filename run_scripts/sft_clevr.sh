#!/usr/bin/env bash
# R1-V's cold start for Qwen2-VL, on R1's reasoning about CLEVR scenes. Arguments are passed on as flags.
# Environment: MODEL, DATASET, NPROC_PER_NODE, OUTPUT_DIR, DEEPSPEED (empty for DDP), FSDP, REPORT_TO, MASTER_PORT.
set -euo pipefail
source "$(dirname "$0")/common.sh"

launch_qwen sft.py \
  --dataset_name "${DATASET:-MMInstruction/Clevr_CoGenT_TrainA_R1}" \
  --output_dir "${OUTPUT_DIR:-outputs/qwen2-vl-clevr-sft}" \
  --run_name qwen2-vl-clevr-sft \
  --per_device_train_batch_size 4 \
  --gradient_accumulation_steps 4 \
  --gradient_checkpointing true \
  --learning_rate 2e-5 \
  --lr_scheduler_type cosine \
  --warmup_steps 0.1 \
  --num_train_epochs 1 \
  "$@"
