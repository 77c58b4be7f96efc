"""From hidden states to the log-probs of chosen tokens, without ever holding all the logits."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig, PreTrainedModel

from open_r1.modeling.prompt import Group, Prompt, hashable
from open_r1.modeling.scalar import has_scalar_head
from open_r1.sharing.fused_head import fused_head_works, fused_scores
from open_r1.sharing.transfers import index_on, to_device

TOKENS_AT_ONCE = 512  # when the mini-batch size is left to us: 311 MB of fp32 logits with Qwen's vocabulary
_STATISTICS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "is_top1": lambda logits, tokens: (logits.argmax(dim=-1) == tokens).float(),
    "mean_logits": lambda logits, tokens: logits.mean(dim=-1),
    "log_sum_sq_probs": lambda logits, tokens: logits.softmax(dim=-1).square_().sum(dim=-1).log(),
}


@dataclass(frozen=True)
class TeacherTargets:
    """What a teacher made of some completions, and how the student's distribution is compared with that."""

    scores: Mapping[tuple[Prompt, Sequence[int]], Tensor]  # by prompt and completion, each (tokens, ...)
    # From the student's (tokens, vocabulary) log-probs, the sampled tokens and their `scores`, to (tokens,).
    divergence: Callable[[Tensor, Tensor, Tensor], Tensor]

    def of(self, groups: Sequence[Group]) -> Tensor:
        return torch.cat([self.scores[group.prompt, hashable(one)] for group in groups for one in group.completions])


@dataclass(frozen=True)
class HeadSettings:
    temperature: float = 1.0
    mini_batch_size: int = 0  # completions whose logits exist at once; 0 counts tokens instead
    fp32: bool = False  # project in fp32 even under mixed precision
    entropy_gradient: bool = False  # only an entropy bonus needs it, and it costs memory
    suppressed: tuple[int, ...] = ()  # tokens whose probability `kept_log_mass` leaves out
    entropies: bool = True  # without them, they are given as 0
    statistics: tuple[str, ...] = ()  # of `_STATISTICS`: what a supervised trainer's loss reads beside the log-probs
    teacher: TeacherTargets | None = None


def token_scores(
    model: PreTrainedModel,
    hidden: Tensor,
    completions: Sequence[Sequence[int]],
    settings: HeadSettings,
    teacher_scores: Tensor | None = None,
) -> dict[str, Tensor]:
    """Compute those of `Scores`' fields that the head and the settings give, each (tokens,).

    `hidden` is (tokens, width): the state that predicts each token. `teacher_scores` are of the same tokens.
    """
    head, config = model.get_output_embeddings(), model.config.get_text_config()
    if has_scalar_head(model):
        return {"values": _values(head, hidden)}
    targets = index_on(hidden.device, [token for completion in completions for token in completion])
    suppressed = index_on(hidden.device, settings.suppressed) if settings.suppressed else None
    by_token = [targets] if teacher_scores is None else [targets, to_device(teacher_scores, hidden.device)]
    sizes: int | list[int] = TOKENS_AT_ONCE
    if step := settings.mini_batch_size:
        sizes = [sum(map(len, completions[start : start + step])) for start in range(0, len(completions), step)]

    needs_only_two = not settings.statistics and suppressed is None and settings.teacher is None  # of the scores

    def score_mini_batch(states: Tensor, tokens: Tensor, *teachers: Tensor) -> dict[str, Tensor]:
        # One name for each stage, so that the last stage's values are freed.
        log_probs = finish_logits(project(head, states, settings.fp32), config)
        if needs_only_two and fused_head_works(log_probs.device, log_probs.dtype):
            log_probs, entropies = fused_scores(log_probs, tokens, settings.temperature)
            entropies = entropies if settings.entropy_gradient else entropies.detach()
            return {"log_probs": log_probs} | ({"entropies": entropies} if settings.entropies else {})
        log_probs = log_probs.float()
        log_probs = log_probs if settings.temperature == 1 else log_probs / settings.temperature
        scores = {name: _STATISTICS[name](log_probs.detach(), tokens) for name in settings.statistics}
        log_probs = log_probs.log_softmax(dim=-1)
        scores["log_probs"] = log_probs.gather(-1, tokens.unsqueeze(-1)).squeeze(-1)
        if suppressed is not None:
            scores["kept_log_mass"] = torch.log1p(-log_probs.detach()[:, suppressed].exp().sum(dim=-1))
        if settings.entropies:
            scores["entropies"] = entropy(log_probs if settings.entropy_gradient else log_probs.detach())
        if settings.teacher is not None:
            scores["divergences"] = settings.teacher.divergence(log_probs, tokens, *teachers)
        return scores

    def score_all(states: Tensor) -> dict[str, Tensor]:
        # Checkpointing keeps no logits: the backward pass projects each mini-batch again, one at a time.
        # It starts with the last one, whose logits may as well stay.
        *earlier, last = zip(*(part.split(sizes) for part in (states, *by_token)), strict=True)
        scores = [
            checkpoint(score_mini_batch, *mini_batch, use_reentrant=False, preserve_rng_state=False)
            for mini_batch in earlier
        ]
        scores.append(score_mini_batch(*last))
        return {name: torch.cat([part[name] for part in scores]) for name in scores[0]}

    # One call of the module, however many mini-batches: ZeRO-3 and FSDP gather its weight in hooks, on all ranks.
    with replaced_forward(head, score_all):
        return head(hidden)


def _values(head: nn.Module, hidden: Tensor) -> Tensor:
    """The scalar head's output, in fp32: the losses take differences of these, which 16 bits would round away."""
    with ExitStack() as stack:
        for layer in (module for module in head.modules() if isinstance(module, nn.Linear)):  # peft wraps a copy
            stack.enter_context(replaced_forward(layer, partial(project, layer, fp32=True)))
        return head(hidden).squeeze(-1)


def entropy(log_probs: Tensor) -> Tensor:
    terms = log_probs.exp() * log_probs if log_probs.requires_grad else log_probs.exp().mul_(log_probs)
    return -terms.sum(dim=-1)


def project(head: Any, hidden: Tensor, fp32: bool) -> Tensor:
    if not isinstance(head, nn.Linear):  # it has an adapter
        return type(head).forward(head, hidden)
    return linear(hidden, head.weight, head.bias, fp32)


def linear(hidden: Tensor, weight: Tensor, bias: Tensor | None = None, fp32: bool = False) -> Tensor:
    if not fp32:
        return nn.functional.linear(hidden, weight, bias)
    with torch.autocast(hidden.device.type, enabled=False):
        return nn.functional.linear(hidden.float(), weight.float(), None if bias is None else bias.float())


def output_layer(model: PreTrainedModel, hidden: Tensor, copies: bool) -> dict[str, Tensor]:
    """Return the head's whole weight and bias. Take `copies` if a backend would reshard them, or training move them."""
    head, found = model.get_output_embeddings(), {}

    def read(states: Tensor) -> Tensor:
        for name in ("weight", "bias"):
            if (tensor := getattr(head, name)) is not None:
                found[name] = tensor.detach().clone() if copies else tensor.detach()
        return states

    with replaced_forward(head, read):  # ZeRO-3 gathers them only for a call of the module
        head(hidden)
    return found


def finish_logits(logits: Tensor, config: PreTrainedConfig) -> Tensor:
    """Scale or cap the logits, as some models do after the projection. That is done in fp32."""
    if scale := getattr(config, "logit_scale", None):  # Cohere
        logits = logits.float() * scale
    if divisor := getattr(config, "logits_scaling", None):  # Granite
        logits = logits.float() / divisor
    if cap := getattr(config, "final_logit_softcapping", None):  # Gemma
        logits = torch.tanh(logits.float() / cap) * cap
    return logits


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Change what a module computes, while the hooks around it still run."""
    previous = module.__dict__.get("forward")
    module.forward = forward
    try:
        yield
    finally:
        if previous is None:
            del module.forward
        else:
            module.forward = previous
