#!/usr/bin/env bash
# GRPO for Qwen2.5-VL-3B on gymnasium's FrozenLake, from its screen: random maps that do not slip, a window of two
# screens, and GiGPO's advantages. It needs the gym extra. Arguments are passed on as flags.
# Environment: DATASET (default: levels that it writes to outputs/frozen-lake-levels), and the others of grpo_clevr.sh.
set -euo pipefail
source "$(dirname "$0")/common.sh"
use_project

levels=${DATASET:-outputs/frozen-lake-levels}
[ -e "$levels" ] || python "$ROOT/examples/frozen_lake/write_levels.py" "$levels"

MODEL=${MODEL:-Qwen/Qwen2.5-VL-3B-Instruct} train_qwen \
  --dataset_name "$levels" \
  --output_dir "${OUTPUT_DIR:-outputs/qwen2.5-vl-frozen-lake}" \
  --run_name qwen2.5-vl-frozen-lake \
  --environment gym:FrozenLake-v1 \
  --environment_kwargs '{"is_slippery": false, "invalid_action_reward": -0.1}' \
  --max_turns 12 \
  --max_turn_length 128 \
  --keep_images 2 \
  --turn_advantage gigpo \
  --loss_type dapo \
  --freeze_vision \
  --per_device_train_batch_size 2 \
  --gradient_accumulation_steps 4 \
  --gradient_checkpointing true \
  --beta 0.01 \
  --max_steps 300 \
  --eval_strategy steps \
  --eval_steps 20 \
  --eval_on_start \
  "$@"
