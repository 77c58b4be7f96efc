#!/usr/bin/env bash
# Serves a model for grpo_vllm_server.sh, on GPUs that the trainer does not use. Arguments go to `vllm serve`.
# Environment: MODEL, TENSOR_PARALLEL_SIZE, CONTEXT_LENGTH, TEMPERATURE (the trainer's), SERVER_HOST, SERVER_PORT,
# WEIGHT_TRANSFER (empty on a CPU, where the server can sample but take no weights).
# Whoever reaches this server can replace its weights, so it listens on this machine alone by default.
set -euo pipefail
source "$(dirname "$0")/common.sh"
use_project

transfer=${WEIGHT_TRANSFER-'{"backend": "nccl"}'}
mode=processed_logprobs
if [[ ${TEMPERATURE:-1} =~ ^1(\.0*)?$ ]]; then mode=raw_logprobs; fi

VLLM_SERVER_DEV_MODE=1 exec vllm serve "${MODEL:-Qwen/Qwen2-VL-2B-Instruct}" \
  --host "${SERVER_HOST:-127.0.0.1}" \
  --port "${SERVER_PORT:-8000}" \
  --tensor-parallel-size "${TENSOR_PARALLEL_SIZE:-1}" \
  --max-model-len "${CONTEXT_LENGTH:-2048}" \
  --logprobs-mode "$mode" \
  --generation-config vllm \
  --mm-processor-device cpu \
  --trust-request-mm-kwargs \
  --enable-scale-out \
  ${transfer:+--weight-transfer-config "$transfer"} \
  "$@"
