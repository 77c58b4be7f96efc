#!/usr/bin/env bash
# Teaches SmolVLM-256M to count drawn shapes with GRPO, scores it before and after, and writes a report.
# Two CPU cores are enough. Arguments are passed on to the training as flags.
# Environment: SEED, OUTPUT_DIR, MODEL, STEPS, TEST_ROWS.
set -euo pipefail
source "$(dirname "$0")/common.sh"
install_project

model=${MODEL:-HuggingFaceTB/SmolVLM-256M-Instruct}
out=${OUTPUT_DIR:-$ROOT/outputs/quickstart}
seed=${SEED:-0}
steps=${STEPS:-50}
use_first_gpu

# This model writes no <think> tags, so it is asked for the number alone. Images are seen at 256×256.
task=(--dataset_name "$out/data" --question_template direct --max_pixels 65536)

evaluate() {
  echo "== Scoring the model $1 training" >&2
  open-r1 eval "${task[@]}" --model_name_or_path "$2" --output_dir "$out/$1" --max_completion_length 16 >&2
}

open-r1 scenes --output_dir "$out/data" --train_rows $((steps * 4)) --test_rows "${TEST_ROWS:-120}" --seed "$seed" >&2
evaluate before "$model"

# At twice this learning rate, the policy often narrows to a few answers and stops learning.
# A number, a full stop and the end take 4 tokens. Without the length penalty, running on would cost nothing.
# A GPU records its decoding by default. A CPU would not for so few tokens, and is asked to, so that both run one path.
echo "== Training" >&2
open-r1 grpo "${task[@]}" \
  --model_name_or_path "$model" \
  --output_dir "$out/run" \
  --overwrite_output_dir \
  --reward_funcs accuracy length:4 \
  --per_device_train_batch_size 4 \
  --num_generations 8 \
  --max_completion_length 5 \
  --max_steps "$steps" \
  --learning_rate 5e-6 \
  --beta 0 \
  --decoding graph \
  --freeze_vision \
  --gradient_checkpointing false \
  --logging_steps 1 \
  --save_strategy no \
  --seed "$seed" \
  "$@" >&2

evaluate after "$out/run"
python "$ROOT/run_scripts/compare_counts.py" "$out/before" "$out/after"
open-r1 report "$out/run"
