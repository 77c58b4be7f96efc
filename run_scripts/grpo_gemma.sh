#!/usr/bin/env bash
# GRPO for Gemma 3 4B on GeoQA. With MODEL=google/gemma-4-E2B-it, for Gemma 4. Arguments are passed on as flags.
# Environment: as for grpo_clevr.sh.
set -euo pipefail
source "$(dirname "$0")/common.sh"

# Gemma 3 sees every image at 896×896. Its tower stayed frozen in the model's own training too.
MODEL=${MODEL:-google/gemma-3-4b-it} train_qwen \
  --dataset_name "${DATASET:-leonardPKU/GEOQA_R1V_Train_8K}" \
  --output_dir "${OUTPUT_DIR:-outputs/gemma-geoqa}" \
  --run_name gemma-geoqa \
  --max_pixels 802816 \
  --freeze_vision \
  --max_completion_length 1024 \
  --gradient_checkpointing true \
  --num_train_epochs 1 \
  "$@"
