#!/usr/bin/env bash
# R1's recipe in small, on SmolVLM-256M: a supervised cold start that teaches the format, then GRPO with the accuracy
# and format rewards, then a score for each stage. Two CPU cores are enough.
# Environment: SEED, OUTPUT_DIR, MODEL, SFT_STEPS, STEPS, TEST_ROWS.
set -euo pipefail
source "$(dirname "$0")/common.sh"
install_project

model=${MODEL:-HuggingFaceTB/SmolVLM-256M-Instruct}
out=${OUTPUT_DIR:-$ROOT/outputs/r1-pipeline}
seed=${SEED:-0}
sft_steps=${SFT_STEPS:-12}
steps=${STEPS:-40}
use_first_gpu

task=(--question_template think --max_pixels 65536)
training=(
  --overwrite_output_dir --per_device_train_batch_size 4 --freeze_vision --gradient_checkpointing false
  --logging_steps 3 --save_strategy no
)

open-r1 scenes --output_dir "$out/data" --train_rows $((steps * 4)) --test_rows "${TEST_ROWS:-120}" --seed "$seed" >&2
# The cold start has scenes of its own, and its counts are guesses: whatever counting is learnt, GRPO has taught it.
open-r1 scenes --output_dir "$out/guesses" --thinking --guesses \
  --train_rows $((sft_steps * 4)) --test_rows 1 --seed $((seed + 1000)) >&2

# Left alone, this model never writes the tags, so the format reward would have nothing to reinforce.
echo "== Cold start" >&2
open-r1 sft "${task[@]}" "${training[@]}" \
  --model_name_or_path "$model" \
  --dataset_name "$out/guesses" \
  --output_dir "$out/cold-start" \
  --max_steps "$sft_steps" \
  --learning_rate 5e-5 \
  --seed "$seed" >&2

echo "== GRPO" >&2
open-r1 grpo "${task[@]}" "${training[@]}" \
  --model_name_or_path "$out/cold-start" \
  --dataset_name "$out/data" \
  --output_dir "$out/grpo" \
  --reward_funcs accuracy format \
  --num_generations 8 \
  --max_completion_length 24 \
  --max_steps "$steps" \
  --learning_rate 5e-6 \
  --beta 0 \
  --seed "$seed" >&2

echo "== Scoring" >&2
open-r1 eval "${task[@]}" \
  --model_name_or_path "$model" "$out/cold-start" "$out/grpo" \
  --dataset_name "$out/data" \
  --output_dir "$out/scores" \
  --max_completion_length 24
