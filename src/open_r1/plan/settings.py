"""From training flags to a `PlannedRun`. Building TRL's configs would choose this machine's devices."""

import argparse
import os
from dataclasses import replace
from typing import Any

import torch

from open_r1.config.distill import check_teaching
from open_r1.data.replies import REPLIES_OF
from open_r1.distributed.settings import backend_config
from open_r1.modeling.loading import load_bare_config
from open_r1.plan.anatomy import Anatomy
from open_r1.plan.job import PlannedRun, Teacher
from open_r1.plan.prompts import Lengths, lengths_of
from open_r1.rl.teacher_setup import naming_the_teachers_flags
from open_r1.runs.options import batches_in_flight
from open_r1.sampling.decoding import Decoding
from open_r1.sharing.config import sharing_config
from open_r1.sharing.ulysses import check_ulysses_size
from open_r1.tools.options import DefaultLength, TurnOptions
from open_r1.utils.errors import UsageError

GB = 1e9
GIB = 2**30  # in which cards are sold
_USUAL_REPLY_TOKENS = 512
_OF_A_TEACHER = ("model_name_or_path", "min_pixels", "max_pixels")
_COUNTS = ("num_gpus", "gpu_memory", "prompt_tokens", "per_device_train_batch_size", "gradient_accumulation_steps")
_COUNTS_IF_PRESENT = ("num_generations", "max_completion_length", "max_tokens_per_pass", "max_prompt_length")


def job_of(flags: argparse.Namespace, config: Any, model: Anatomy, lengths: Lengths) -> PlannedRun:
    given = vars(flags)
    devices, device_bytes, on_cpu = _devices(flags)
    backend = _backend(flags, devices)
    optimizer = str(getattr(flags.optim, "value", flags.optim))
    allows_pure_bf16 = optimizer in ("adamw_torch", "adamw_torch_fused") and not flags.fp16
    shares = flags.share_prompt and sharing_config(config, is_verified=flags.sharing_verified) is not None
    if flags.ulysses_size != 1:
        check_ulysses_size(flags.ulysses_size, config, devices)

    samples, prompts = REPLIES_OF[flags.trainer] is None, flags.per_device_train_batch_size
    in_a_step = prompts * flags.gradient_accumulation_steps * given.get("num_mini_batches", 1)
    together = prompts * (given.get("steps_per_generation") or 0) or in_a_step
    sampled = (given.get("generation_batch_size") or 0) // devices or together
    lifetime = max(sampled // prompts, 1) * given.get("num_iterations", 1)
    reply = lengths.reply or max((given.get("max_length") or 0) - lengths.prompt, 0) or _USUAL_REPLY_TOKENS
    uses_vllm = bool(given.get("use_vllm"))
    dtype = flags.dtype or "float32"
    decoding = Decoding.of(flags) if samples else Decoding()
    turns, length = TurnOptions.of(flags), given.get("max_completion_length")
    length = turns.default_lengths()[0] if isinstance(length, DefaultLength) else length
    job = PlannedRun(
        model,
        flags.trainer,
        devices,
        device_bytes,
        on_cpu,
        prompt_tokens=lengths.prompt,
        image_tokens=lengths.image,
        prompts=prompts,
        micro_batches=flags.gradient_accumulation_steps,
        sampled_prompts=sampled if samples else 0,
        batches_in_flight=batches_in_flight(given.get("max_staleness", 0), in_a_step // prompts, lifetime),
        group_size=flags.num_generations if samples else 1 if flags.trainer == "sft" else 2,
        completion_tokens=(length or 4096) if samples else reply,
        contexts=turns.turns if turns.keep_images or turns.history_func else 1,
        **backend,
        half_compute=bool(flags.fp16 or (not on_cpu if flags.bf16 is None else flags.bf16)),
        dtype_bytes=model.file_bytes if dtype == "auto" else getattr(torch, dtype).itemsize,
        pure_bf16=flags.pure_bf16,
        optimizer_bytes=_optimizer_bytes(optimizer),
        lora_rank=flags.lora_r if flags.use_peft else 0,
        lora_dropout=flags.lora_dropout,
        quantized_bits=4 if flags.load_in_4bit else 8 if flags.load_in_8bit else 0,
        has_reference=given.get("beta", 0) != 0 and flags.trainer != "distill",
        offload_ref_model=given.get("offload_ref_model", False),
        sync_ref_model=given.get("sync_ref_model", False),
        ds3_gather_for_generation=given.get("ds3_gather_for_generation", True),
        vllm_share=flags.vllm_gpu_memory_utilization if uses_vllm and flags.vllm_mode == "colocate" else 0,
        uses_vllm=uses_vllm,
        vllm_sleeps=given.get("vllm_enable_sleep_mode", False),
        vllm_tensor_parallel_size=given.get("vllm_tensor_parallel_size", 1),
        share_prompt=shares,
        reuse_prefill=flags.reuse_prefill,
        freeze_vision=flags.freeze_vision,
        gradient_checkpointing=False not in (flags.gradient_checkpointing, given.get("activation_checkpointing")),
        max_tokens_per_pass=flags.max_tokens_per_pass,
        logit_computation_mini_batch_size=flags.logit_computation_mini_batch_size,
        ulysses_size=flags.ulysses_size,
        allows_pure_bf16=allows_pure_bf16,
        allows_adapter=not (flags.pure_bf16 or given.get("sync_ref_model")),
        allows_more_devices=not given.get("generation_batch_size"),
        allows_vllm=given.get("vllm_mode") == "colocate" and not given.get("cast_lm_head_to_fp32"),
        decoding=decoding.mode,
        max_running_completions=decoding.max_running,
        teacher=_teacher(flags, config, model) if flags.trainer == "distill" else None,
        offload_teacher=given.get("offload_teacher", True),
    )
    job = replace(job, tool_image_tokens=min(lengths.tool_images, job.completion_tokens))
    if uses_vllm:
        decoding.refuse_for_vllm()
    is_sharded = job.shards_weights and not job.ds3_gather_for_generation
    decoding.refuse_what_cannot_be(config, shares, is_sharded, flags.load_in_8bit)
    if obstacle := _obstacle(job, flags, optimizer):
        raise UsageError(f"Training would not start: {obstacle}.")
    return job


def _teacher(flags: argparse.Namespace, config: Any, model: Anatomy) -> Teacher:
    check_teaching(flags)
    if name := flags.teacher_model_name_or_path:
        with naming_the_teachers_flags():
            options = {"revision": flags.teacher_model_revision, "trust_remote_code": flags.trust_remote_code}
            model = Anatomy.of(config := load_bare_config(name, **options), None, ())
    own = {flag: value for flag in _OF_A_TEACHER if (value := getattr(flags, f"teacher_{flag}"))}
    lengths = lengths_of(argparse.Namespace(**vars(flags) | own), config, model.tower, flags.trainer)
    is_the_student = not name and (flags.teacher_follows_student or flags.use_peft)
    return Teacher(model, lengths.prompt, lengths.image, is_the_student, flags.divergence == "full")


def _obstacle(job: PlannedRun, flags: argparse.Namespace, optimizer: str) -> str | None:
    if job.quantized_bits and (job.shards_weights or not job.lora_rank):
        return "--load_in_4bit and --load_in_8bit need --use_peft, and cannot be sharded"
    if job.pure_bf16 and (job.lora_rank or job.zero_stage or not job.allows_pure_bf16):
        return "--pure_bf16 goes with none of --use_peft, DeepSpeed, --fp16 and another --optim"
    if job.fsdp and optimizer.endswith("bit"):
        return f"--optim {optimizer} cannot step FSDP's shards"
    if job.vllm_share and (job.vllm_tensor_parallel_size < 1 or job.devices % job.vllm_tensor_parallel_size):
        return "--vllm_tensor_parallel_size must divide --num_gpus"
    if job.ulysses_size > 1 and not job.share_prompt:
        return "--ulysses_size splits packed sequences, and this run takes the unshared path"
    if job.model.tower is None and (flags.freeze_vision or flags.max_pixels):
        return f"--freeze_vision and --max_pixels need a vision tower, and {flags.model_name_or_path} has none"
    return None


def check_counts(flags: argparse.Namespace) -> None:
    for name in (*_COUNTS, *_COUNTS_IF_PRESENT):
        if (value := getattr(flags, name, None)) is not None and not value > 0:
            raise UsageError(f"--{name} must be above 0, not {value}.")


def _devices(flags: argparse.Namespace) -> tuple[int, float, bool]:
    """The number of devices, the bytes of each, and whether they are CPUs. Without any of the flags, this machine's."""
    is_asked = flags.num_gpus or flags.gpu_memory
    if flags.use_cpu or not (is_asked or torch.cuda.is_available()):
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / (flags.num_gpus or 1)
        return flags.num_gpus or 1, flags.gpu_memory * GIB if flags.gpu_memory else memory, True
    here = torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else 80 * GIB
    return flags.num_gpus or torch.cuda.device_count() or 1, flags.gpu_memory * GIB if flags.gpu_memory else here, False


def _backend(flags: argparse.Namespace, devices: int) -> dict[str, Any]:
    is_fsdp = bool(flags.fsdp or flags.fsdp_config)
    if is_fsdp and flags.deepspeed:
        raise UsageError("--deepspeed and --fsdp are two backends. Choose one.")
    deepspeed = backend_config("--deepspeed", flags.deepspeed or {})
    zero = deepspeed.get("zero_optimization", {})
    fsdp = backend_config("--fsdp_config", flags.fsdp_config or {})
    size = fsdp.get("shard_size", devices)

    def offloads(what: str) -> bool:
        return zero.get(f"offload_{what}", {}).get("device", "none") != "none" or bool(fsdp.get("cpu_offload"))

    return {
        "zero_stage": zero.get("stage", 0),
        "sums_in_fp32": deepspeed.get("data_types", {}).get("grad_accum_dtype") == "fp32",
        "fsdp": is_fsdp,
        "shard_size": min(devices, 8 if size == "node" else size),  # a node's usual GPUs
        "has_own_shard_size": "shard_size" in fsdp,
        "offloads_optimizer": offloads("optimizer"),
        "offloads_weights": offloads("param"),
    }


def _optimizer_bytes(name: str) -> float:
    sizes = {"sgd": 0, "adafactor": 0, "4bit": 1, "8bit": 2, "adam": 8, "lion": 4, "rmsprop": 4, "adagrad": 4}
    if (size := next((size for word, size in sizes.items() if word in name), None)) is None:
        raise UsageError(f"The state of --optim {name} has no known size. Plan with adamw_torch instead.")
    return size
