# Sourced by the other scripts.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# install_project [EXTRAS]: makes .venv, installs into it unless it is up to date, and activates it.
install_project() {
  local target=$ROOT${1:+[$1]} stamp=$ROOT/.venv/installed-${1:-base}
  [ -x "$ROOT/.venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$ROOT/.venv"
  if ! cmp -s "$ROOT/pyproject.toml" "$stamp"; then
    "$ROOT/.venv/bin/pip" install --editable "$target" >&2
    cp "$ROOT/pyproject.toml" "$stamp"
  fi
  source "$ROOT/.venv/bin/activate"
}

# use_project: activates .venv, unless the project is already at hand.
use_project() {
  if [ -z "${VIRTUAL_ENV:-}" ] && ! command -v open-r1 >/dev/null && [ -f "$ROOT/.venv/bin/activate" ]; then
    source "$ROOT/.venv/bin/activate"
  fi
}

# use_first_gpu: for a script of one process. Keeps the first of the visible GPUs; an empty list stays empty.
use_first_gpu() {
  local visible=${CUDA_VISIBLE_DEVICES-0}
  export CUDA_VISIBLE_DEVICES=${visible%%,*}
}

# refuse_unusable_gpu PROCESSES FLAGS: exits with status 2 and one message, where each rank would print its own.
refuse_unusable_gpu() {
  if command -v nvidia-smi >/dev/null; then
    python -m open_r1.distributed.devices "$@" || exit
  fi
}

# process_count: prints how many processes launch_qwen starts, over all nodes.
process_count() {
  local processes=${NPROC_PER_NODE:-auto}
  if ! [[ $processes =~ ^[0-9]+$ ]]; then
    processes=$(use_project && python -c "import os, torch; print(torch.cuda.device_count() or os.cpu_count())")
  fi
  echo $((processes * ${NNODES:-1}))
}

# accumulation_for PROMPTS PER_DEVICE: prints the --gradient_accumulation_steps that keep a published batch of PROMPTS,
# whatever the number of processes. Where they do not divide it, it warns and takes the next larger batch.
accumulation_for() {
  local at_once=$(($(process_count) * $2))
  if (($1 % at_once)); then echo "warning: $at_once prompts at once cannot make the published batch of $1." >&2; fi
  echo $((($1 + at_once - 1) / at_once))
}

# launch_qwen SCRIPT FLAGS: what the Qwen2-VL recipes share. A later flag overrides an earlier one.
launch_qwen() {
  local script=$1
  shift
  use_project
  refuse_unusable_gpu "${NPROC_PER_NODE:-auto}" "$@"
  local deepspeed=${DEEPSPEED-$ROOT/local_scripts/zero3.json}
  if [ -n "${FSDP:-}" ]; then deepspeed=${DEEPSPEED-}; fi
  # `exec` lets SIGTERM reach the launcher. "auto" is one process for each GPU or, with none, for each core.
  exec python -m open_r1 launch --nproc_per_node="${NPROC_PER_NODE:-auto}" --nnodes="${NNODES:-1}" \
    --node_rank="${NODE_RANK:-0}" --master_addr="${MASTER_ADDR:-127.0.0.1}" --master_port="${MASTER_PORT:-29500}" \
    "$ROOT/src/open_r1/$script" \
    ${deepspeed:+--deepspeed "$deepspeed"} \
    ${FSDP:+--fsdp_config "$FSDP"} \
    --model_name_or_path "${MODEL:-Qwen/Qwen2-VL-2B-Instruct}" \
    --per_device_train_batch_size 1 \
    --gradient_accumulation_steps 2 \
    --max_pixels 401408 \
    --max_prompt_length 1024 \
    --bf16 \
    --gradient_checkpointing false \
    --logging_steps 1 \
    --save_steps 100 \
    --save_total_limit 4 \
    --report_to "${REPORT_TO:-none}" \
    "$@"
}

# train_qwen FLAGS: the same, with GRPO. A 2B or 3B model fits whole, so ZeRO-2 spares it a gather in every pass.
train_qwen() {
  if [ -z "${MODEL:-}${FSDP:-}" ]; then local DEEPSPEED=${DEEPSPEED-$ROOT/local_scripts/zero2.json}; fi
  launch_qwen grpo.py --num_generations 8 --learning_rate 1e-6 "$@"
}

# evaluate_on PROMPTS NAME FLAGS: what the evaluation recipes share.
evaluate_on() {
  local prompts=$1 name=$2
  shift 2
  use_project
  # R1-V keeps its files in src/eval/prompts/, and the images one folder up.
  local images
  images=$(dirname "$prompts")
  if [ ! -e "$prompts" ]; then
    echo "error: $prompts does not exist. Set DATASET to R1-V's prompt file: see docs/evaluation.md." >&2
    return 2
  elif [ -d "$prompts" ]; then
    images=$prompts
  elif [ "$(basename "$(cd "$images" && pwd)")" = prompts ] && [ -z "$(find "$images" -mindepth 1 -maxdepth 1 ! -type f)" ]; then
    images=$images/..
  fi
  local launcher=(python)
  if [ "${NPROC_PER_NODE:-1}" != 1 ]; then
    refuse_unusable_gpu "$NPROC_PER_NODE" "$@"
    launcher=(torchrun --nproc_per_node="$NPROC_PER_NODE" --master_addr=127.0.0.1 --master_port="${MASTER_PORT:-29500}")
  fi
  "${launcher[@]}" -m open_r1 eval \
    --model_name_or_path "${MODEL:-Qwen/Qwen2-VL-2B-Instruct}" \
    --dataset_name "$prompts" \
    --image_folder "${IMAGE_FOLDER:-$images}" \
    --output_dir "${OUTPUT_DIR:-outputs/eval-$name}" \
    "$@"
}
