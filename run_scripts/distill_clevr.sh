#!/usr/bin/env bash
# On-policy distillation of Qwen2-VL-7B into Qwen2-VL-2B on CLEVR counting. Arguments are passed on as flags.
# Environment: MODEL, TEACHER, DATASET, NPROC_PER_NODE, OUTPUT_DIR, DEEPSPEED (empty for DDP), FSDP, REPORT_TO, MASTER_PORT.
set -euo pipefail
source "$(dirname "$0")/common.sh"

launch_qwen distill.py \
  --teacher_model_name_or_path "${TEACHER:-Qwen/Qwen2-VL-7B-Instruct}" \
  --dataset_name "${DATASET:-leonardPKU/clevr_cogen_a_train}" \
  --output_dir "${OUTPUT_DIR:-outputs/qwen2-vl-clevr-distill}" \
  --run_name qwen2-vl-clevr-distill \
  --reward_funcs accuracy format \
  --learning_rate 1e-6 \
  --max_completion_length 512 \
  --num_train_epochs 1 \
  "$@"
