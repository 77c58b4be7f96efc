#!/usr/bin/env bash
# PPO for Qwen2-VL on CLEVR counting. Arguments are passed on as flags.
# Environment: MODEL, DATASET, NPROC_PER_NODE, OUTPUT_DIR, DEEPSPEED (empty for DDP), FSDP, REPORT_TO, MASTER_PORT.
set -euo pipefail
source "$(dirname "$0")/common.sh"

launch_qwen ppo.py \
  --dataset_name "${DATASET:-leonardPKU/clevr_cogen_a_train}" \
  --output_dir "${OUTPUT_DIR:-outputs/qwen2-vl-clevr-ppo}" \
  --run_name qwen2-vl-clevr-ppo \
  --num_generations 4 \
  --num_mini_batches 2 \
  --num_ppo_epochs 2 \
  --learning_rate 1e-6 \
  --critic_learning_rate 1e-5 \
  --beta 0.01 \
  --lam 1 \
  --max_completion_length 512 \
  --num_train_epochs 1 \
  "$@"
