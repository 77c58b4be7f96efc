#!/usr/bin/env bash
# Teaches SmolVLM-256M where to look: a cold start with calls for random places, then GRPO. The same recipe without
# the tool is the control. Two CPU cores are enough.
# Environment: SEED, OUTPUT_DIR, MODEL, SFT_STEPS, STEPS, TEST_ROWS.
set -euo pipefail
source "$(dirname "$0")/common.sh"
install_project

model=${MODEL:-HuggingFaceTB/SmolVLM-256M-Instruct}
out=${OUTPUT_DIR:-$ROOT/outputs/look}
seed=${SEED:-0}
sft_steps=${SFT_STEPS:-12}
steps=${STEPS:-32}
use_first_gpu

tool=(--environment "$ROOT/examples/look/task.py:Magnifier" --max_turns 2 --max_turn_length 5 --max_completion_length 48)
# The rows alternate between left and right, so that no step pushes the model to one side.
training=(
  --question_template '{question}' --max_pixels 65536 --freeze_vision --gradient_checkpointing false
  --per_device_train_batch_size 4 --shuffle_dataset false --logging_steps 2 --save_strategy no
  --overwrite_output_dir --seed "$seed"
)

# train NAME COLD_START_DATA: takes its further flags from the arrays `cold_start` and `grpo`.
train() {
  echo "== $1: cold start" >&2
  open-r1 sft "${training[@]}" "${cold_start[@]}" --model_name_or_path "$model" --dataset_name "$2" \
    --output_dir "$out/$1/cold-start" --max_steps "$sft_steps" --learning_rate 5e-5 --warmup_steps 1 >&2
  echo "== $1: GRPO" >&2
  open-r1 grpo "${training[@]}" "${grpo[@]}" --model_name_or_path "$out/$1/cold-start" --dataset_name "$out/data/task" \
    --output_dir "$out/$1/grpo" --reward_funcs accuracy --num_generations 16 --max_steps "$steps" \
    --learning_rate 1e-5 --warmup_steps 3 --beta 0 >&2
}

python "$ROOT/examples/look/task.py" "$out/data" "$seed" $((4 * (steps > sft_steps ? steps : sft_steps))) "${TEST_ROWS:-100}"

cold_start=(--assistant_only_loss) grpo=("${tool[@]}")
train with-tool "$out/data/cold_start"
open-r1 eval "${tool[@]}" --dataset_name "$out/data/task" --output_dir "$out/with-tool/scores" \
  --model_name_or_path "$out/with-tool/cold-start" "$out/with-tool/grpo"
open-r1 report "$out/with-tool/grpo" >&2

# Its cold start has the right answers, which can only help it.
cold_start=(--assistant_only_loss false) grpo=(--max_completion_length 4)
train without-tool "$out/data/task"
echo "Without the tool:"
open-r1 eval --dataset_name "$out/data/task" --model_name_or_path "$out/without-tool/grpo" \
  --output_dir "$out/without-tool/scores"
