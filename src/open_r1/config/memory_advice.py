"""Turning an out-of-memory error into the flags that would help."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from open_r1.distributed.backend import Backend
from open_r1.runs.options import kl_weight
from open_r1.utils.errors import UsageError, first_line, is_out_of_memory


@contextmanager
def advising_on_memory(args: Any, uses_peft: bool, phase: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        advice = "".join(f"\n  {line}" for line in _advice(args, uses_peft, phase()))
        raise UsageError(
            f"Ran out of memory in {phase()} ({first_line(error):.200}). These would help:{advice}\n"
            "open-r1 plan, with the same flags, estimates which of them are enough, and knows others."
        ) from error


def _advice(args: Any, uses_peft: bool, phase: str) -> list[str]:
    """List the flags that would save memory: the cheapest first, and none that is already in force."""
    backend, given = Backend.of(args), args._given
    prompts, length = given["per_device_train_batch_size"], getattr(args, "max_completion_length", None)
    accumulated = prompts * given["gradient_accumulation_steps"]
    is_sampling, is_running = phase == "sampling", phase != "start-up"
    uses_vllm, samples = given.get("use_vllm", False), "num_generations" in given
    is_colocated = uses_vllm and args.vllm_mode == "colocate"
    candidates = {
        f"--per_device_train_batch_size 1 --gradient_accumulation_steps {accumulated}: "
        "the same step in smaller parts": is_running and not is_sampling and prompts > 1,
        "--ds3_gather_for_generation false: keep the weights sharded while sampling, which is slow": (
            is_sampling and backend.shards_weights and args.ds3_gather_for_generation and not uses_vllm
        ),
        "--vllm_enable_sleep_mode: free vLLM's memory between rollouts": is_colocated
        and not args.vllm_enable_sleep_mode,
        f"--vllm_gpu_memory_utilization {given.get('vllm_gpu_memory_utilization', 0) / 2:g}": is_colocated,
        "--share_prompt true": not args.share_prompt,
        f"--max_tokens_per_pass {max(args.max_tokens_per_pass // 2, 1)}: the same step in smaller passes": is_running,
        "--reuse_prefill false": is_running and samples and args.reuse_prefill and backend.is_plain and not uses_vllm,
        "--gradient_checkpointing true": phase in ("update", "critic") and not args.gradient_checkpointing,
        "--logit_computation_mini_batch_size 0": is_running and args.logit_computation_mini_batch_size > 1,
        "--bf16": not (args.bf16 or args.fp16 or args.pure_bf16),
        f"--max_pixels {(args.max_pixels or 2 * 401408) // 2}: fewer image tokens": is_running,
        f"--max_completion_length {max((length or 0) // 2, 1)}": is_running and samples,
        "--deepspeed zero3: shard weights and optimizer among the GPUs": not backend.shards_weights,
        "--deepspeed zero3_offload: keep them in CPU memory": not backend.fsdp,
        "--fsdp_config fsdp2_offload: keep weights and optimizer in CPU memory": backend.fsdp,
        "--offload_ref_model true": given.get("offload_ref_model") is False
        and not (uses_peft or backend.shards_weights),
        "--offload_teacher true": given.get("offload_teacher") is False and not backend.shards_weights,
        "--divergence sampled: no logits of the teacher's": given.get("divergence") == "full" and args.beta == 1,
        "--freeze_vision": not (args.freeze_vision or uses_peft),
        "--use_peft --dtype bfloat16: train an adapter, with no second model as the reference": not uses_peft,
        "--load_in_4bit": uses_peft and not backend.shards_weights,
        "--beta 0: no reference model": samples and kl_weight(args) != 0 and not uses_peft,
    }
    return [line for line, applies in candidates.items() if applies]
