#!/usr/bin/env bash
# GRPO for Qwen3.5-2B on GeoQA, with thinking on. Install the `fla` extra first. Arguments are passed on as flags.
# Environment: as for grpo_clevr.sh.
set -euo pipefail
source "$(dirname "$0")/common.sh"

# Unless asked to think, the small models' template writes an empty <think> block, and the format could not be earned.
MODEL=${MODEL:-Qwen/Qwen3.5-2B} train_qwen \
  --dataset_name "${DATASET:-leonardPKU/GEOQA_R1V_Train_8K}" \
  --output_dir "${OUTPUT_DIR:-outputs/qwen3.5-geoqa}" \
  --run_name qwen3.5-geoqa \
  --chat_template_kwargs '{"enable_thinking": true}' \
  --max_completion_length 2048 \
  --gradient_checkpointing true \
  --num_train_epochs 1 \
  "$@"
