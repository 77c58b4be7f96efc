"""Changes that save memory, from those that cost least to those that change what is learned."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from open_r1.plan.estimate import estimate
from open_r1.plan.job import Job

_MAX_OPTIONS = 4
_MAX_DEVICES = 512


@dataclass(frozen=True)
class Remedy:
    flags: str
    cost: str
    changes: dict[str, Any]
    excludes: str = ""  # remedies that share this cannot be combined


def options_that_fit(job: Job) -> list[list[Remedy]]:
    """The cheapest set of remedies that fits; then others, each without the dearest remedy of those before it."""
    available = [*_mild_remedies(job), *_drastic_remedies(job)]
    options: list[list[Remedy]] = []
    while len(options) < _MAX_OPTIONS and (option := _cheapest(job, available)):
        options.append(option)
        available.remove(option[-1])
    counts = (job.devices * 2**power for power in range(1, 10) if job.devices * 2**power <= _MAX_DEVICES)
    for count in counts if job.allows_more_devices and not job.on_cpu else ():
        shard_size = job.shard_size if job.has_own_shard_size else count
        more = Remedy(f"--num_gpus {count}", "more GPUs", {"devices": count, "shard_size": shard_size})
        larger = applied(job, [more])
        mild = [] if _fits(larger, []) else _cheapest(larger, list(_mild_remedies(larger)))
        if _fits(larger, mild):
            return [*options, [more, *mild]]
    return options


def applied(job: Job, remedies: Sequence[Remedy]) -> Job:
    return replace(job, **{name: value for remedy in remedies for name, value in remedy.changes.items()})


def _fits(job: Job, remedies: Sequence[Remedy]) -> bool:
    return estimate(applied(job, remedies)).peak <= job.device_bytes


def _cheapest(job: Job, available: Sequence[Remedy]) -> list[Remedy]:
    """Take remedies in order until it fits, then give back each one that turns out not to be needed."""
    taken: list[Remedy] = []
    for remedy in available:
        taken = [earlier for earlier in taken if not (earlier.excludes and earlier.excludes == remedy.excludes)]
        taken.append(remedy)
        if _fits(job, taken):
            for earlier in reversed(taken[:-1]):
                if _fits(job, rest := [other for other in taken if other is not earlier]):
                    taken = rest
            return taken
    return []


def _zero(stage: int, devices: int, offloads: bool = False) -> Remedy:
    changes = {"zero_stage": stage, "shard_size": devices, "offloads_optimizer": offloads, "offloads_weights": offloads}
    cost = "much slower, and needs CPU memory" if offloads else "more communication"
    return Remedy(f"--deepspeed zero{stage}{'_offload' * offloads}", cost, changes, "engine")


def _can_use_zero(job: Job) -> bool:
    return not (job.fsdp or job.pure_bf16 or job.quantized_bits)


def _mild_remedies(job: Job) -> Iterator[Remedy]:
    """Remedies that keep the training the same, and make it a little slower."""
    if job.vllm_share and not job.vllm_sleeps and not job.on_cpu:
        yield Remedy("--vllm_enable_sleep_mode", "a moment at each step", {"vllm_sleeps": True})
    if job.logit_computation_mini_batch_size:
        yield Remedy("--logit_computation_mini_batch_size 0", "nothing", {"logit_computation_mini_batch_size": 0})
    for budget in (4096, 2048):
        if budget < job.max_tokens_per_pass:
            yield Remedy(f"--max_tokens_per_pass {budget}", "more passes", {"max_tokens_per_pass": budget}, "budget")
    if job.sampled_prompts and job.reuse_prefill:
        yield Remedy("--reuse_prefill false", "each prompt once more", {"reuse_prefill": False})
    if job.has_reference and not job.offload_ref_model:
        yield Remedy("--offload_ref_model true", "a copy at each use", {"offload_ref_model": True})
    if job.teacher and not job.offload_teacher:
        yield Remedy("--offload_teacher true", "a copy at each use", {"offload_teacher": True})
    for stage in (2, 3) if _can_use_zero(job) and job.devices > 1 else ():
        if stage > job.zero_stage:
            yield _zero(stage, job.devices)
    if job.records_decoding:
        yield Remedy("--decoding eager", "slower sampling", {"decoding": "eager"})
    if not job.gradient_checkpointing:
        yield Remedy("--gradient_checkpointing true", "a third more compute", {"gradient_checkpointing": True})
    if not (job.half_compute or job.pure_bf16 or job.on_cpu):
        yield Remedy("--bf16", "16-bit rounding", {"half_compute": True})
    for size in (2, 4, 8) if job.share_prompt else ():
        if size > job.ulysses_size and job.devices % size == job.model.heads % size == 0:
            yield Remedy(f"--ulysses_size {size}", "more communication", {"ulysses_size": size}, "team")


def _drastic_remedies(job: Job) -> Iterator[Remedy]:
    samples, is_full = job.sampled_prompts > 0, not job.lora_rank
    if job.is_plain and job.devices == 1 and is_full and job.allows_pure_bf16 and not job.pure_bf16:
        yield Remedy("--pure_bf16", "16-bit weights, with compensated updates", {"pure_bf16": True}, "engine")
    if samples and job.shards_weights and job.ds3_gather_for_generation and not job.uses_vllm:
        yield Remedy("--ds3_gather_for_generation false", "very slow sampling", {"ds3_gather_for_generation": False})
    if _can_use_zero(job) and not (job.offloads_weights or job.on_cpu):
        yield _zero(3, job.devices, offloads=True)
    if job.trains_vision:
        yield Remedy("--freeze_vision", "the vision tower does not learn", {"freeze_vision": True})
    if job.allows_adapter and (is_full or job.dtype_bytes > 2):
        adapter = {"lora_rank": job.lora_rank or 16, "dtype_bytes": 2}
        cost = "only an adapter learns" if is_full else "16-bit frozen weights"
        yield Remedy("--use_peft " * is_full + "--dtype bfloat16", cost, adapter, "engine" * (job.devices == 1))
    if job.allows_adapter and not (job.shards_weights or job.quantized_bits):
        quantized = {"lora_rank": job.lora_rank or 16, "dtype_bytes": 2, "quantized_bits": 4}
        flags = "--use_peft " * is_full + "--dtype bfloat16 --load_in_4bit"
        yield Remedy(flags, "an adapter on 4-bit weights", quantized, "engine")
    if samples and job.completion_tokens > 128:
        half = job.completion_tokens // 2
        yield Remedy(f"--max_completion_length {half}", "shorter answers", {"completion_tokens": half})
