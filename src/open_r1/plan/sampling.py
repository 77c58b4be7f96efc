"""The bytes of the built-in sampler, which takes its slots and pages from the memory that it finds free."""

from open_r1.plan import activations
from open_r1.plan.activations import Load
from open_r1.plan.job import PlannedRun
from open_r1.sampling.capacity import BYTES_FOR_A_LOGIT, MAX_SLOTS, MEMORY_SHARE, Demand
from open_r1.sampling.unshared import COMPLETIONS_AT_ONCE
from open_r1.sharing.layers.kv_cache import PAGE_SIZE
from open_r1.sharing.layers.paged_kernel import KERNEL_PAGE_SIZE


def sampler_bytes(job: PlannedRun, free_bytes: float) -> dict[str, float]:
    """Its activations, logits and KV cache, and as `runtime` its graphs' pool, which a GPU keeps for the next batch."""
    if not job.share_prompt:
        return _unshared(job)
    device, model, size = "cpu" if job.on_cpu else "gpu", job.model, job.compute_bytes
    groups = [(job.prompt_tokens - 1, job.group_size, job.completion_tokens)] * job.sampled_prompts
    groups *= job.batches_in_flight
    page_size = PAGE_SIZE if job.on_cpu or size == 4 else KERNEL_PAGE_SIZE
    demand, asked = Demand.of(groups, model.layer_stack, model.vocabulary, size, page_size), job.max_running_completions
    capacity = demand.within(MEMORY_SHARE[device] * free_bytes, asked or MAX_SLOTS[device], is_fixed=asked is not None)

    at_once = min(-(-capacity.slots // job.group_size), max(job.max_tokens_per_pass // job.prompt_tokens, 1))
    prefill = activations.without_gradient(job, Load(at_once, 0))
    prefill += at_once * activations.sequence_cache(job, job.prompt_tokens, size)  # before it is copied into pages
    crops = activations.without_gradient(job, Load(0, 1)) if job.tool_image_tokens else 0
    logits, layer = capacity.slots * model.vocabulary * BYTES_FOR_A_LOGIT, 4 * model.mlp_width + 12 * model.width
    parts = {"activations": max(prefill, crops), "logits": logits, "KV cache": demand.bytes_of(capacity) - logits}
    if job.records_decoding and job.on_cpu:  # a tape keeps every layer's temporaries
        parts["activations"] += capacity.slots * layer * size * model.layers
    elif job.records_decoding:
        parts["runtime"] = parts.pop("logits") + capacity.slots * layer * size
    return parts


def _unshared(job: PlannedRun) -> dict[str, float]:
    completions = min(job.sampled_prompts, max(COMPLETIONS_AT_ONCE // job.group_size, 1)) * job.group_size
    tokens = job.prompt_tokens + job.completion_tokens
    return {
        "activations": activations.without_gradient(job, Load(completions, 0)),
        "logits": completions * job.model.vocabulary * BYTES_FOR_A_LOGIT,
        "KV cache": completions * activations.sequence_cache(job, tokens, activations.state_bytes(job)),
    }
