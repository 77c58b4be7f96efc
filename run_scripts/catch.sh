#!/usr/bin/env bash
# Teaches SmolVLM-256M a game from its pixels: a cold start with moves at random, then GRPO with a window of one screen.
# Two CPU cores are enough.
# Environment: SEED, OUTPUT_DIR, MODEL, SFT_STEPS, STEPS, TEST_LEVELS.
set -euo pipefail
source "$(dirname "$0")/common.sh"
install_project

model=${MODEL:-HuggingFaceTB/SmolVLM-256M-Instruct}
out=${OUTPUT_DIR:-$ROOT/outputs/catch}
seed=${SEED:-0}
sft_steps=${SFT_STEPS:-12}
use_first_gpu

game=(--environment "$ROOT/examples/catch/game.py:Catch" --keep_images 1 --max_turns 4 --max_turn_length 4)
training=(
  --max_pixels 65536 --freeze_vision --gradient_checkpointing false --per_device_train_batch_size 4
  --logging_steps 2 --save_strategy no --overwrite_output_dir --shuffle_dataset false --seed "$seed"
)

echo "== cold start" >&2
python "$ROOT/examples/catch/game.py" "$out/data" "$seed" $((4 * sft_steps))
open-r1 sft "${training[@]}" --model_name_or_path "$model" --dataset_name "$out/data" --output_dir "$out/cold-start" \
  --assistant_only_loss --max_steps "$sft_steps" --learning_rate 5e-5 --warmup_steps 1 >&2

echo "== GRPO" >&2
open-r1 grpo "${training[@]}" "${game[@]}" --model_name_or_path "$out/cold-start" --output_dir "$out/grpo" \
  --dataset_name "seeds:$((1000 * seed))-$((1000 * seed + 999))" \
  --turn_advantage gigpo --num_generations 16 --max_steps "${STEPS:-30}" --learning_rate 1e-5 --warmup_steps 3 \
  --beta 0 >&2

open-r1 eval "${game[@]}" --dataset_name "seeds:1000000-$((999999 + ${TEST_LEVELS:-100}))" --output_dir "$out/scores" \
  --model_name_or_path "$out/cold-start" "$out/grpo"
open-r1 report "$out/grpo" >&2
