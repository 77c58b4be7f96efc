#!/usr/bin/env bash
# R1-V's GRPO for Qwen2.5-VL-3B on GeoQA geometry, with 16 prompts in a step. Arguments are passed on as flags.
# Environment: MODEL, DATASET, NPROC_PER_NODE, OUTPUT_DIR, DEEPSPEED (empty for DDP), FSDP, REPORT_TO, MASTER_PORT.
set -euo pipefail
source "$(dirname "$0")/common.sh"

accumulation=$(accumulation_for 16 1)
train_qwen \
  --model_name_or_path "${MODEL:-Qwen/Qwen2.5-VL-3B-Instruct}" \
  --dataset_name "${DATASET:-leonardPKU/GEOQA_R1V_Train_8K}" \
  --output_dir "${OUTPUT_DIR:-outputs/qwen2.5-vl-geoqa}" \
  --run_name qwen2.5-vl-geoqa \
  --question_template r1v \
  --gradient_accumulation_steps "$accumulation" \
  --lr_scheduler_type constant \
  --gradient_checkpointing true \
  --min_pixels 3136 \
  --max_pixels 501760 \
  --max_prompt_length 4096 \
  --max_completion_length 2048 \
  --num_train_epochs 2 \
  --save_steps 200 \
  "$@"
