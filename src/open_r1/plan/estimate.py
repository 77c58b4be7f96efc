"""The bytes on one device at each of a step's high-water marks."""

from dataclasses import dataclass, replace

from open_r1.plan import activations
from open_r1.plan.activations import Load
from open_r1.plan.job import PlannedRun, Teacher
from open_r1.plan.sampling import sampler_bytes

PARTS = (
    "weights",
    "gradients",
    "optimizer",
    "reference",
    "teacher",
    "activations",
    "logits",
    "KV cache",
    "vLLM",
    "runtime",
)
LIBRARIES = {"cpu": 0.92e9, "gpu": 1.2e9}  # in a process; a CUDA context, NCCL and kernels' workspaces
_VLLM_RUNTIME = 1e9  # its graphs and workspaces
_VLLM_TOKENS_AT_ONCE = 4096
_ALLOCATOR_SLACK = 0.15  # of what is allocated and freed within a step
_MAX_KEPT_BY_MALLOC = 0.3e9  # freed blocks that a CPU process does not give back

Parts = dict[str, float]


@dataclass(frozen=True)
class Estimate:
    phases: dict[str, Parts]
    offloaded: float  # bytes of CPU memory in each process

    @property
    def peak(self) -> float:
        return max(sum(parts.values()) for parts in self.phases.values())


def fits(job: PlannedRun) -> bool:
    return not starves_vllm(job) and estimate(job).peak <= job.device_bytes


def starves_vllm(job: PlannedRun) -> bool:
    """Whether a colocated vLLM engine would fail to start in its share of a GPU."""
    return bool(job.vllm_share) and not job.on_cpu and job.vllm_share * job.device_bytes < vllm_bytes(job, sequences=1)


def vllm_bytes(job: PlannedRun, sequences: int) -> float:
    """What a colocated vLLM engine needs on each GPU, to run so many sequences of full length at once."""
    size, tokens = job.compute_bytes, job.prompt_tokens + job.completion_tokens
    for_a_sequence = activations.sequence_cache(job, tokens, size)
    shared_out = (job.model.parameters * size + sequences * for_a_sequence) / job.vllm_tensor_parallel_size
    prefill = activations.without_gradient(job, Load(max(_VLLM_TOKENS_AT_ONCE // job.prompt_tokens, 1), 0))
    return shared_out + prefill + _VLLM_RUNTIME


def estimate(job: PlannedRun) -> Estimate:
    """Estimate a device's memory once the optimizer has its state, so from the second step on."""
    load, models = Load.largest(job), 2 if job.trainer == "ppo" else 1  # the critic trains as the policy does
    held = {"weights": models * _weights(job), "optimizer": models * _optimizer(job), "reference": _reference(job)}
    held["teacher"] = _teacher_weights(job)
    gradients = models * _gradients(job)
    away = {
        "weights": job.offloads_weights,
        "optimizer": job.offloads_optimizer,
        "reference": job.offloads_weights if job.shards_weights else job.offload_ref_model,
        "teacher": job.offloads_weights if job.shards_weights else job.offload_teacher,
    }
    away = {name: is_away and not job.on_cpu for name, is_away in away.items()}
    offloaded = sum(held[name] for name in held if away[name]) + gradients * away["optimizer"]
    always = {name: 0 if away[name] else size for name, size in held.items()}
    always["vLLM"] = 0 if job.vllm_sleeps else job.vllm_share * job.device_bytes
    gradients *= not away["optimizer"]
    # DDP's buckets are a second copy, and ZeRO keeps its partition.
    standing = gradients if job.zero_stage == 3 or (job.is_plain and job.devices > 1) else 0
    fresh = 0 if job.zero_stage == 3 else gradients
    in_fp32 = 4 * job.trained / job.shard_size if job.zero_stage and not away["optimizer"] else 0  # ZeRO casts them
    if job.zero_stage == 1 and job.sums_in_fp32 and job.weight_bytes == 2:  # the sums are whole, and stay
        standing, fresh, in_fp32 = gradients, gradients / 2, 0
    always["gradients"] = standing

    prefill = _kept_prefill(job)
    phases: dict[str, Parts] = {}
    if job.sampled_prompts:
        phases["sampling"] = _sampling(job, prefill, held=sum(always.values()) + _libraries(job))
    if job.has_reference:
        phases["reference"] = {
            "weights": _working_weights(job, backward=False) + prefill["weights"],
            "reference": held["reference"] if away["reference"] and not job.shards_weights else 0,
            "activations": activations.without_gradient(job, load) / job.ulysses_size + prefill["activations"],
            "logits": activations.logits(job, load, backward=False),
        }
    if job.teacher is not None:
        always["teacher"] += _teacher_head(job, job.teacher, is_at_hand=not (away["teacher"] or job.shards_weights))
        visiting = held["teacher"] if away["teacher"] and not job.shards_weights else 0
        phases["teacher"] = _teaching(job, job.teacher, prefill) | {"teacher": visiting}
    # In a step's first backward pass, gradients appear only as activations are freed.
    accumulates = job.micro_batches > 1 or not load.is_whole_micro_batch or models > 1
    head = _head_gradient(job)
    phases["backward"] = {
        "weights": _working_weights(job, backward=True) + prefill["weights"],
        "gradients": fresh * accumulates + head,
        "activations": activations.saved_for_backward(job, load),
        "logits": activations.logits(job, load, backward=True),
    }
    phases["update"] = {"gradients": fresh + max(in_fp32, head)}

    always["runtime"] = _runtime(job, phases, fresh, graphs=phases.get("sampling", {}).pop("runtime", 0))
    totals = {
        name: {part: always.get(part, 0) + phase.get(part, 0) for part in PARTS} for name, phase in phases.items()
    }
    return Estimate(totals, offloaded)


def _runtime(job: PlannedRun, phases: dict[str, Parts], fresh_gradients: float, graphs: float) -> float:
    churn = max(
        phase.get("activations", 0) + phase.get("logits", 0) + phase.get("KV cache", 0) for phase in phases.values()
    )
    kept = min(churn + fresh_gradients, _MAX_KEPT_BY_MALLOC) if job.on_cpu else graphs
    return _libraries(job) + _ALLOCATOR_SLACK * churn + kept


def _libraries(job: PlannedRun) -> float:
    return LIBRARIES["cpu" if job.on_cpu else "gpu"]


def _weights(job: PlannedRun) -> float:
    model = job.model
    quantized = model.in_quantizable if job.quantized_bits else 0
    bits = {0: 0, 4: 4.5, 8: 8}[job.quantized_bits]  # a block of 64 has a scale too
    adapter = job.trained * (job.weight_bytes if job.zero_stage else 4) if job.lora_rank else 0
    whole = (model.parameters - quantized) * job.weight_bytes + quantized * bits / 8 + adapter
    return whole / (job.shard_size if job.shards_weights else 1)


def _gradients(job: PlannedRun) -> float:
    size = 4 if (job.sums_in_fp32 if job.zero_stage else job.lora_rank) else job.weight_bytes
    return job.trained * size / (job.shard_size if job.fsdp or job.zero_stage >= 2 else 1)


def _head_gradient(job: PlannedRun) -> float:
    """The bytes of the head's extra gradient.

    Each mini-batch of logits makes one of its own, which is then added to the others'.
    """
    is_trained = job.model.beside_adapter > 0 or not job.lora_rank
    return 4 * job.model.vocabulary * job.model.width if is_trained and job.trainer != "reward-model" else 0


def _optimizer(job: PlannedRun) -> float:
    """The bytes of the optimizer's state.

    They include DeepSpeed's fp32 master weights, or are `--pure_bf16`'s two moments and its compensation.
    """
    size = 6 if job.pure_bf16 else job.optimizer_bytes + (4 if job.zero_stage else 0)
    return job.trained * size / (1 if job.is_plain else job.shard_size)


def _reference(job: PlannedRun) -> float:
    if not job.has_reference or job.lora_rank:
        return 0
    has_cast_layers = job.casts and job.is_plain and not job.sync_ref_model
    return _weights(job) - (2 * job.model.in_linear_layers if has_cast_layers else 0)


def _teacher_weights(job: PlannedRun) -> float:
    if job.teacher is None or job.teacher.is_the_student:
        return 0
    return job.teacher.model.parameters * job.compute_bytes / (job.shard_size if job.shards_weights else 1)


def _teacher_head(job: PlannedRun, teacher: Teacher, is_at_hand: bool) -> float:
    """The copy of its output layer that stays on the device."""
    if not teacher.gives_logits or (is_at_hand and not teacher.is_the_student):
        return 0
    size = job.weight_bytes if teacher.is_the_student else job.compute_bytes
    return teacher.model.vocabulary * teacher.model.width * size


def _teaching(job: PlannedRun, teacher: Teacher, prefill: Parts) -> Parts:
    """The bytes of the teacher's pass, which packs all the prompts that were sampled together on one device."""
    own = replace(job, model=teacher.model, prompt_tokens=teacher.prompt_tokens, image_tokens=teacher.image_tokens)
    own = replace(own, prompts=job.sampled_prompts, ulysses_size=1)
    load = Load.largest(own)
    return {
        "weights": _working_weights(own, backward=False) + prefill["weights"],
        "activations": activations.without_gradient(own, load) + prefill["activations"],
        "logits": 0 if teacher.gives_logits else activations.logits(own, load, backward=False),
    }


def _working_weights(job: PlannedRun, backward: bool) -> float:
    """Copies that a pass makes: gathered layers, or autocast's 16-bit weights."""
    model = job.model
    if job.shards_weights:
        return (model.in_embeddings + 3 * model.in_a_layer) * job.compute_bytes
    if not (job.casts and backward):
        return 0
    # It keeps those that train until the forward pass ends. The others stay only if a layer saves them.
    return 2 * (job.trained if job.gradient_checkpointing else model.parameters)


def _kept_prefill(job: PlannedRun) -> Parts:
    """The bytes that reusing the prefill holds.

    The first micro-batch's prompts keep their graph from sampling until they are trained on.
    """
    applies = job.sampled_prompts and job.share_prompt and job.reuse_prefill and job.is_plain
    if not applies or job.uses_vllm or job.has_dropout or job.ulysses_size > 1:
        return {"weights": 0, "activations": 0}
    prompts = min(job.prompts, max(job.max_tokens_per_pass // job.prompt_tokens, 1))
    copies = 0 if job.gradient_checkpointing else _working_weights(job, backward=True)
    return {"weights": copies, "activations": activations.saved_for_backward(job, Load(prompts, 0))}


def _sampling(job: PlannedRun, prefill: Parts, held: float) -> Parts:
    """The bytes of sampling, beside those that are `held` throughout."""
    model = job.model
    if job.uses_vllm:
        return {"vLLM": job.vllm_share * job.device_bytes * job.vllm_sleeps}
    if job.shards_weights:
        copies = model.parameters * job.compute_bytes if job.ds3_gather_for_generation else _working_weights(job, False)
        copies += _decoding_copy(job)
    else:
        copies = max(2 * job.trained * job.casts, _decoding_copy(job))  # it takes the room of autocast's
    weights = copies + prefill["weights"]
    parts = sampler_bytes(job, job.device_bytes - held - weights - prefill["activations"])
    return parts | {"weights": weights, "activations": parts["activations"] + prefill["activations"]}


def _decoding_copy(job: PlannedRun) -> float:
    """The weights that `sampling/weights.py` casts, fuses, widens or lays out anew. It shares the others."""
    if not job.records_decoding:
        return 0
    model = job.model
    head = model.vocabulary * model.width
    if job.casts:
        return (model.in_quantizable + model.in_experts + head) * job.compute_bytes
    if job.on_cpu:
        return (model.in_quantizable + head) * job.compute_bytes
    return (model.in_quantizable if job.lora_rank else model.in_fusable) * job.compute_bytes
