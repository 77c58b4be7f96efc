"""Changes that save memory, from those that cost least to those that change what is learned."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from open_r1.plan.estimate import fits, starves_vllm, vllm_bytes
from open_r1.plan.job import PlannedRun

_MAX_OPTIONS = 4
_MAX_DEVICES = 512
_MAX_VLLM_SHARE = 0.9
_LADDERS = ("budget", "ulysses", "slots")  # groups in which each remedy saves more than the one before it


@dataclass(frozen=True)
class Remedy:
    flags: str
    cost: str
    changes: dict[str, Any]
    excludes: str = ""  # remedies that share this cannot be combined


def options_that_fit(job: PlannedRun) -> list[list[Remedy]]:
    """The cheapest set of remedies that fits; then others, each without the dearest remedy of those before it."""
    available = [*_mild_remedies(job), *_drastic_remedies(job)]
    options: list[list[Remedy]] = []
    while len(options) < _MAX_OPTIONS and (option := _cheapest(job, available)):
        options.append(option)
        available = [remedy for remedy in available if not _is_alike(remedy, option[-1])]
    if job.on_cpu or not job.allows_more_devices:
        return options
    count = job.devices
    while (count := 2 * count) <= _MAX_DEVICES:
        shard_size = job.shard_size if job.has_own_shard_size else count
        more = Remedy(f"--num_gpus {count}", "more GPUs", {"devices": count, "shard_size": shard_size})
        larger = applied(job, [more])
        mild = [] if _fits(larger, []) else _cheapest(larger, list(_mild_remedies(larger)))
        if _fits(larger, mild):
            return [*options, [more, *mild]]
    return options


def applied(job: PlannedRun, remedies: Sequence[Remedy]) -> PlannedRun:
    return replace(job, **{name: value for remedy in remedies for name, value in remedy.changes.items()})


def _is_alike(remedy: Remedy, other: Remedy) -> bool:
    """Whether they are one change, or differ only in a number."""
    return remedy is other or (remedy.excludes == other.excludes != "backend" and remedy.cost == other.cost)


def _fits(job: PlannedRun, remedies: Sequence[Remedy]) -> bool:
    return fits(applied(job, remedies))


def _cheapest(job: PlannedRun, available: Sequence[Remedy]) -> list[Remedy]:
    """Take remedies in order, one of each group, until it fits. Then keep only what is needed of them."""
    groups: dict[str, list[Remedy]] = {}
    for remedy in available:
        others = [
            members[-1:] if name in _LADDERS else members for name, members in groups.items() if name != remedy.excludes
        ]
        groups.setdefault(remedy.excludes or remedy.flags, []).append(remedy)
        for earlier in itertools.product(*others):
            if _fits(job, taken := [*sorted(earlier, key=available.index), remedy]):
                return _mildest(job, taken, groups)
    return []


def _mildest(job: PlannedRun, taken: list[Remedy], groups: dict[str, list[Remedy]]) -> list[Remedy]:
    """Give back each remedy that is not needed, the dearest first, or trade it for a cheaper one of its group."""
    for index in reversed(range(len(taken) - 1)):
        choices = [[], *([one] for one in groups[taken[index].excludes or taken[index].flags])]
        trials = ([*taken[:index], *choice, *taken[index + 1 :]] for choice in choices)
        taken = next(trial for trial in trials if _fits(job, trial))
    return taken


def _zero(stage: int, devices: int, offloads: bool = False) -> Remedy:
    changes = {"zero_stage": stage, "shard_size": devices, "sums_in_fp32": True}
    changes |= {"offloads_optimizer": offloads, "offloads_weights": offloads}
    cost = "much slower, and needs CPU memory" if offloads else "more communication"
    return Remedy(f"--deepspeed zero{stage}{'_offload' if offloads else ''}", cost, changes, "backend")


def _can_use_zero(job: PlannedRun) -> bool:
    return not (job.fsdp or job.pure_bf16 or job.quantized_bits)


def _mild_remedies(job: PlannedRun) -> Iterator[Remedy]:
    """Remedies that keep the training the same, and make it a little slower."""
    if job.vllm_share and not job.vllm_sleeps and not job.on_cpu:
        yield Remedy("--vllm_enable_sleep_mode", "a moment at each step", {"vllm_sleeps": True})
    if job.vllm_share:
        yield from _vllm_shares(job)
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
    for stage in (2, 3):
        if _can_use_zero(job) and job.devices > 1 and stage > job.zero_stage:
            yield _zero(stage, job.devices)
    if (slots := job.max_running_completions) is not None:
        for fewer in (slots >> halvings for halvings in range(1, slots.bit_length())):
            changes = {"max_running_completions": fewer}
            yield Remedy(f"--max_running_completions {fewer}", "slower sampling", changes, "slots")
    if not job.uses_vllm:
        yield from _vllm_shares(job)
    if job.records_decoding:
        yield Remedy("--decoding eager", "slower sampling", {"decoding": "eager"}, "sampler")
    if job.vllm_share:
        yield Remedy("--use_vllm false", "the built-in sampler", {"uses_vllm": False, "vllm_share": 0}, "sampler")
    if not job.gradient_checkpointing:
        yield Remedy("--gradient_checkpointing true", "a third more compute", {"gradient_checkpointing": True})
    if not (job.half_compute or job.pure_bf16 or job.on_cpu):
        yield Remedy("--bf16", "16-bit rounding", {"half_compute": True})
    for size in (2, 4, 8):
        if job.share_prompt and size > job.ulysses_size and job.devices % size == job.model.heads % size == 0:
            yield Remedy(f"--ulysses_size {size}", "more communication", {"ulysses_size": size}, "ulysses")


def _vllm_shares(job: PlannedRun) -> Iterator[Remedy]:
    """The least share of a GPU in which a colocated vLLM engine runs a group at once, on one GPU or several."""
    has_own_flags = job.decoding != "auto" or job.max_running_completions
    can_switch = not has_own_flags and job.ds3_gather_for_generation and job.quantized_bits != 8
    if job.on_cpu or not (job.allows_vllm and can_switch):
        return
    for size in sorted({job.vllm_tensor_parallel_size, 2, 4, 8}):
        if size < job.vllm_tensor_parallel_size or job.devices % size or job.model.heads % size:
            continue
        needed = vllm_bytes(replace(job, vllm_tensor_parallel_size=size), job.group_size)
        share = math.ceil(100 * needed / job.device_bytes) / 100
        if share > _MAX_VLLM_SHARE or (job.uses_vllm and share >= job.vllm_share and not starves_vllm(job)):
            continue
        flags = [f"--vllm_gpu_memory_utilization {share:g}"]
        changes: dict[str, Any] = {"vllm_share": share, "vllm_tensor_parallel_size": size}
        if size != job.vllm_tensor_parallel_size:
            flags.append(f"--vllm_tensor_parallel_size {size}")
        if not job.uses_vllm:
            flags.insert(0, "--use_vllm --vllm_enable_sleep_mode")
            changes |= {"uses_vllm": True, "vllm_sleeps": True}
        yield Remedy(" ".join(flags), "vLLM, with room for one group", changes, "sampler")


def _drastic_remedies(job: PlannedRun) -> Iterator[Remedy]:
    samples, is_full = job.sampled_prompts > 0, not job.lora_rank
    half_adapter = "--use_peft --dtype bfloat16" if is_full else "--dtype bfloat16"
    if job.is_plain and job.devices == 1 and is_full and job.allows_pure_bf16 and not job.pure_bf16:
        yield Remedy("--pure_bf16", "16-bit weights, with compensated updates", {"pure_bf16": True}, "backend")
    if samples and job.shards_weights and job.ds3_gather_for_generation and not job.uses_vllm:
        sharded = {"ds3_gather_for_generation": False}
        yield Remedy("--ds3_gather_for_generation false", "very slow sampling", sharded, "sampler")
    if _can_use_zero(job) and not (job.offloads_weights or job.on_cpu):
        yield _zero(3, job.devices, offloads=True)
    if job.trains_vision:
        yield Remedy("--freeze_vision", "the vision tower does not learn", {"freeze_vision": True})
    if job.allows_adapter and (is_full or job.dtype_bytes > 2):
        adapter = {"lora_rank": job.lora_rank or 16, "dtype_bytes": 2}
        cost = "only an adapter learns" if is_full else "16-bit frozen weights"
        yield Remedy(half_adapter, cost, adapter, "backend" if job.devices == 1 else "")
    if job.allows_adapter and not (job.shards_weights or job.quantized_bits):
        quantized = {"lora_rank": job.lora_rank or 16, "dtype_bytes": 2, "quantized_bits": 4}
        yield Remedy(f"{half_adapter} --load_in_4bit", "an adapter on 4-bit weights", quantized, "backend")
    if samples and job.completion_tokens > 128:
        half = job.completion_tokens // 2
        yield Remedy(f"--max_completion_length {half}", "shorter answers", {"completion_tokens": half})
