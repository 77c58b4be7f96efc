#!/usr/bin/env bash
# EasyR1's GRPO for Qwen2.5-VL-7B on Geometry3K: 512 prompts × 5 are sampled at once, and train four steps of 128.
# Arguments are passed on as flags. REWARD=path/to/math.py:compute_score takes EasyR1's own reward function.
# Environment: MODEL, DATASET, NPROC_PER_NODE, OUTPUT_DIR, DEEPSPEED (empty for DDP), FSDP, REPORT_TO, MASTER_PORT.
set -euo pipefail
source "$(dirname "$0")/common.sh"

accumulation=$(accumulation_for 128 2)
sampled=$((4 * accumulation * 2 * $(process_count))) # whole steps, also where the processes do not divide 128
rewards=(--reward_funcs accuracy boxed_format --reward_weights 0.9 0.1)
if [ -n "${REWARD:-}" ]; then rewards=(--reward_funcs "$REWARD"); fi

launch_qwen grpo.py \
  --model_name_or_path "${MODEL:-Qwen/Qwen2.5-VL-7B-Instruct}" \
  --dataset_name "${DATASET:-hiyouga/geometry3k}" \
  --output_dir "${OUTPUT_DIR:-outputs/qwen2.5-vl-geometry3k}" \
  --run_name qwen2.5-vl-geometry3k \
  --question_template easyr1 \
  "${rewards[@]}" \
  --num_generations 5 \
  --generation_batch_size "$sampled" \
  --per_device_train_batch_size 2 \
  --gradient_accumulation_steps "$accumulation" \
  --loss_type dapo \
  --epsilon 0.2 --epsilon_high 0.3 --delta 3 \
  --beta 0.01 \
  --learning_rate 1e-6 --lr_scheduler_type constant --weight_decay 0.01 \
  --gradient_checkpointing true \
  --min_pixels 262144 --max_pixels 4194304 \
  --max_prompt_length 2048 --max_completion_length 2048 \
  --num_train_epochs 15 \
  --seed 1 \
  --eval_strategy steps --eval_steps 20 --eval_on_start --dataset_test_split test --per_device_eval_batch_size 128 \
  --eval_temperature 0.6 --eval_top_p 0.95 \
  --held_out_overlap skip \
  --save_steps 20 --save_total_limit 3 \
  "$@"
