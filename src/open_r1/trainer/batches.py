"""Between TRL's padded tensors, with one row for each completion, and our groups."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from torch import Tensor

from open_r1.modeling.prompt import Group, Prompt
from open_r1.modeling.rows import LoadedRow
from open_r1.runs.recorder import Rollout

Batch = dict[str, Any]

# On top of TRL's keys, a batch has two lists with one entry for each completion.
PROMPTS = "encoded_prompts"
ROLLOUTS = "rollouts"
# Only where completions without a gradient are skipped: what the entropy metric uses in place of their scores.
SAMPLED_ENTROPIES = "sampled_entropies"
SCORED = "is_scored"  # for each completion, in the loss


@dataclass
class Generation:
    """What our hooks hand each other while TRL samples and grades one batch. One entry for each completion."""

    rows: list[LoadedRow]
    indexes: list[int] = field(default_factory=list)  # of the rows, among the usable ones
    completion_ids: list[list[int]] = field(default_factory=list)
    log_probs: list[Sequence[float]] = field(default_factory=list)  # vLLM's
    entropies: list[Sequence[float]] = field(default_factory=list)
    rewards: list[list[float]] = field(default_factory=list)
    has_signal: list[bool] = field(default_factory=list)
    extras: list[dict[str, Any]] = field(default_factory=list)  # what reward functions gave to `log_extra`
    tensors: Batch = field(default_factory=dict)  # what TRL made of them: masks, advantages, log-probs

    def saved(self) -> dict[str, Any]:
        """What training still needs. The rows are loaded again."""
        return {name: getattr(self, name) for name in ("indexes", "completion_ids", "rewards", "tensors")}

    def groups(self, size: int) -> list["Generation"]:
        starts = range(0, len(self.rows), size)
        return [Generation(**{name: getattr(self, name)[at : at + size] for name in _LISTS}) for at in starts]

    @classmethod
    def joined(cls, parts: Sequence["Generation"]) -> "Generation":
        lists: dict[str, Any] = {name: [item for part in parts for item in getattr(part, name)] for name in _LISTS}
        return cls(**lists)

    @property
    def prompts(self) -> list[Prompt]:
        return [row.prompt for row in self.rows]


_LISTS = [own.name for own in fields(Generation) if own.name != "tensors"]


def wanted(batch: Batch) -> list[bool] | None:
    """Which completions have a gradient, if the others are skipped."""
    return (batch["advantages"] != 0).tolist() if SAMPLED_ENTROPIES in batch else None


def runs_of(prompts: Sequence[Prompt]) -> list[tuple[Prompt, int]]:
    """Each prompt with the number of consecutive completions that share it."""
    return [(prompt, len(list(repeats))) for prompt, repeats in itertools.groupby(prompts)]


def to_groups(prompts: Sequence[Prompt], completion_ids: Tensor, completion_mask: Tensor) -> list[Group]:
    # A completion that is masked out whole keeps one token, so that a backward pass always has a graph.
    lengths = completion_mask.sum(dim=1).clamp(min=1).tolist()
    completions = (ids[:length] for ids, length in zip(completion_ids.tolist(), lengths, strict=True))
    return [Group(prompt, list(itertools.islice(completions, count))) for prompt, count in runs_of(prompts)]


def split_batch(batch: Batch, parts: int) -> list[Batch]:
    """Equal parts in the same order, which keeps groups whole. TRL would shuffle the completions first."""
    size = len(batch[PROMPTS]) // parts
    return [
        {name: value[start : start + size] if _is_per_completion(value) else value for name, value in batch.items()}
        for start in range(0, size * parts, size)
    ]


def to_batch(generation: Generation, reward_names: list[str], tokenizer: Any) -> Batch:
    return generation.tensors | {PROMPTS: generation.prompts, ROLLOUTS: rollouts(generation, reward_names, tokenizer)}


def rollouts(generation: Generation, reward_names: list[str], tokenizer: Any) -> list[Rollout]:
    """Those of a generation that TRL never saw, because dynamic sampling left it out, have no advantage."""
    advantages = generation.tensors["advantages"].tolist() if generation.tensors else [None] * len(generation.rows)
    texts = [
        row.reply_text(tokenizer, ids) for row, ids in zip(generation.rows, generation.completion_ids, strict=True)
    ]
    graded = zip(generation.rows, texts, generation.completion_ids, generation.rewards, advantages, strict=True)
    return [
        Rollout(row.example, len(row.prompt), text, ids, _by_name(reward_names, rewards), advantage)
        for row, text, ids, rewards, advantage in graded
    ]


def _by_name(names: Sequence[str], rewards: Sequence[float]) -> dict[str, float]:
    """Of the terms that share a name, at most one applies."""
    applied = {name: value for name, value in zip(names, rewards, strict=True) if not math.isnan(value)}
    return dict.fromkeys(names, math.nan) | applied


def _is_per_completion(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, Tensor) and value.dim() > 0)
