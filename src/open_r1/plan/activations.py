"""The bytes that a pass keeps for its backward pass, and those that it needs only for a moment."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from open_r1.plan.job import PlannedRun
from open_r1.sharing.head import TOKENS_AT_ONCE
from open_r1.sharing.layers.attention import Attention
from open_r1.sharing.layers.delta_kernels import CHUNK
from open_r1.sharing.layers.interface import LayerKind

_BACKWARD_TEMPORARIES = 0.5  # of one layer's saved tensors


@dataclass(frozen=True)
class Load:
    """One pass on one device."""

    prompts: int  # times that one is computed
    completions: int
    is_whole_micro_batch: bool = True

    @classmethod
    def largest(cls, job: PlannedRun) -> "Load":
        """The largest pass, as `sharing/passes.py` splits a micro-batch of full-length prompts and completions."""
        budget, prompt, completion = job.max_tokens_per_pass, job.prompt_tokens, job.completion_tokens
        size = job.group_size * job.contexts
        if not job.share_prompt:
            prompts = completions = min(size, max(budget // (prompt + completion), 1))
        else:
            in_a_piece = min(size, max(max(budget - prompt, budget // 2) // completion, 1))
            fitting = budget // (prompt + in_a_piece * completion) if in_a_piece == size else 1
            prompts = min(job.prompts, max(fitting, 1))
            completions = prompts * in_a_piece
        return cls(prompts, completions, completions == job.prompts * size and job.ulysses_size == 1)


def saved_for_backward(job: PlannedRun, load: Load) -> float:
    model = job.model
    tokens, patches = _tokens(job, load), _patches(job, load) * job.trains_vision
    kinds = Counter(model.layer_stack.kinds)
    parts = [(layers, _decoder_layer(job, load, kind), tokens * model.width) for kind, layers in kinds.items()]
    if model.tower is not None:
        parts.append((model.tower.layers, patches * _tower_layer(job), patches * model.tower.width))
    widest = max(layer for _, layer, _ in parts)
    if job.gradient_checkpointing:
        kept = widest + sum(layers * inputs * state_bytes(job) for layers, _, inputs in parts)
    else:
        kept = sum(layers * layer for layers, layer, _ in parts)
    return (kept + widest * _BACKWARD_TEMPORARIES) / job.ulysses_size + _pixels(job, load)


def without_gradient(job: PlannedRun, load: Load) -> float:
    """The peak bytes of a pass without gradients. One layer's MLP is the widest moment."""
    model = job.model
    decoder = _tokens(job, load) * (3 * model.mlp_width * job.compute_bytes + 4 * model.width * state_bytes(job))
    tower = 0 if model.tower is None else 3 * model.tower.mlp_width * job.compute_bytes + 16 * model.tower.width
    return max(decoder, _patches(job, load) * tower) + _pixels(job, load)


def logits(job: PlannedRun, load: Load, backward: bool) -> float:
    """The fp32 bytes of one mini-batch: the log-probs, and beside them entropies' terms or the gradients."""
    if job.trainer == "reward-model":
        return 0
    at_once = job.logit_computation_mini_batch_size * job.completion_tokens or TOKENS_AT_ONCE
    tokens = min(load.completions * job.completion_tokens / job.ulysses_size, at_once)
    of_a_divergence = 3 if job.teacher and job.teacher.gives_logits else 0  # the teacher's log-probs, and two factors
    return tokens * job.model.vocabulary * 4 * (3 + of_a_divergence if backward else 2)


def sequence_cache(job: PlannedRun, tokens: int, itemsize: int) -> float:
    """The bytes of one sequence's keys and values, with the delta nets' states."""
    for_a_token, for_a_sequence = job.model.layer_stack.cache_bytes(itemsize)
    return tokens * for_a_token + for_a_sequence


def _tokens(job: PlannedRun, load: Load) -> int:
    return load.prompts * job.prompt_tokens + load.completions * job.completion_tokens


def _patches(job: PlannedRun, load: Load) -> int:
    tokens = load.prompts * job.image_tokens + load.completions * job.tool_image_tokens
    return 0 if job.model.tower is None else tokens * job.model.tower.patches_in_a_token


def _pixels(job: PlannedRun, load: Load) -> float:
    tower = job.model.tower
    return 0 if tower is None else _patches(job, load) * 3 * tower.frames_in_a_patch * tower.patch_side**2 * 4


def state_bytes(job: PlannedRun) -> int:
    return 4 if job.casts else job.compute_bytes


def _is_lean(job: PlannedRun) -> bool:
    """Whether `sharing/mlp.py` applies."""
    return job.share_prompt and not (job.gradient_checkpointing or job.lora_rank or job.zero_stage == 3)


def _decoder_layer(job: PlannedRun, load: Load, kind: LayerKind) -> float:
    model, size = job.model, job.compute_bytes
    norms = 2 * model.width * (4 + state_bytes(job))
    # Each projection keeps its input. They share it, unless each makes a copy of its own by casting or by dropout.
    inputs = model.width * size * (5 if job.casts or job.lora_rank else 2)
    mlp = model.mlp_width * size * (2 if _is_lean(job) and not model.has_experts else 4)
    dropout_masks = (5 * model.width + model.query_width + model.mlp_width) * size * job.has_dropout
    mixing = _attention(job, load, kind) if isinstance(kind, Attention) else _delta_net(job, load, kind)
    return _tokens(job, load) * (norms + inputs + mlp + dropout_masks) + mixing


def _attention(job: PlannedRun, load: Load, kind: Attention) -> float:
    size = job.compute_bytes
    # Every completion has a copy of the prompt's keys and values that it sees, and on a CPU a mask too.
    recent = min(job.prompt_tokens, (job.share_prompt and kind.window) or job.prompt_tokens)
    seen = load.completions * (recent + job.completion_tokens)
    keys = (seen + load.prompts * job.prompt_tokens * job.share_prompt) * 2 * kind.key_heads * kind.head_size * size
    masks = seen * job.completion_tokens * size * (job.on_cpu and job.share_prompt)
    return _tokens(job, load) * 3 * kind.heads * kind.head_size * size + keys + masks


def _delta_net(job: PlannedRun, load: Load, kind: Any) -> float:
    """The bytes that a delta net saves. On a GPU, `fla` recomputes a chunk's products, which torch keeps in fp32."""
    shape, size = kind.shape, job.compute_bytes
    around = 2 * shape.channels * size + 5 * 4 * shape.value_heads * shape.value_size  # convolution, gated norm
    for_a_head = (2 * shape.key_size + shape.value_size + CHUNK) * size
    if job.on_cpu or size == 4:
        for_a_head = 4 * (10 * shape.key_size + 3 * shape.value_size + 5 * CHUNK)
        for_a_head += 4 * shape.key_size * shape.value_size // CHUNK
    return _tokens(job, load) * (around + shape.value_heads * for_a_head) + load.completions * 4 * shape.matrix_size


def _tower_layer(job: PlannedRun) -> float:
    """The bytes that one vision layer saves for one patch."""
    tower, size = job.model.tower, job.compute_bytes
    assert tower is not None
    lean, whole = (2, 4) if job.model.tower_is_gated else (1, 3)
    mlp = tower.mlp_width * size * (lean if _is_lean(job) else whole)
    return tower.width * (2 * state_bytes(job) + 9 * size) + mlp
