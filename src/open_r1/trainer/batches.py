"""Between TRL's padded tensors, with one row for each completion, and our groups."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from open_r1.modeling.prompt import Group, Prompt
from open_r1.modeling.rows import LoadedRow
from open_r1.runs.recorder import Rollout

Batch = dict[str, Any]

# On top of TRL's keys, a batch has two lists with one entry for each completion.
PROMPTS = "encoded_prompts"
ROLLOUTS = "rollouts"


@dataclass
class Generation:
    """What our hooks hand each other while TRL samples and grades one batch. One entry for each completion."""

    rows: list[LoadedRow]
    completion_ids: list[list[int]] = field(default_factory=list)
    rewards: list[list[float]] = field(default_factory=list)
    tensors: Batch = field(default_factory=dict)  # what TRL made of them: masks, advantages, log-probs

    def saved(self) -> dict[str, Any]:
        """All but the rows, which the data loader gives again."""
        return {"completion_ids": self.completion_ids, "rewards": self.rewards, "tensors": self.tensors}

    @property
    def prompts(self) -> list[Prompt]:
        return [row.prompt for row in self.rows]


def runs_of(prompts: Sequence[Prompt]) -> list[tuple[Prompt, int]]:
    """Each prompt with the number of consecutive completions that share it."""
    return [(prompt, len(list(repeats))) for prompt, repeats in itertools.groupby(prompts)]


def to_groups(prompts: Sequence[Prompt], completion_ids: Tensor, completion_mask: Tensor) -> list[Group]:
    # A completion that is masked out whole keeps one token, so that a backward pass always has a graph.
    lengths = completion_mask.sum(dim=1).clamp(min=1).tolist()
    completions = (ids[:length] for ids, length in zip(completion_ids.tolist(), lengths, strict=True))
    return [Group(prompt, list(itertools.islice(completions, count))) for prompt, count in runs_of(prompts)]


def widen(scores: Tensor, width: int) -> Tensor:
    return pad(scores, (0, width - scores.size(1)))


def split_batch(batch: Batch, parts: int) -> list[Batch]:
    """Equal parts in the same order, which keeps groups whole. TRL would shuffle the completions first."""
    size = len(batch[PROMPTS]) // parts
    return [
        {name: value[start : start + size] if _is_per_completion(value) else value for name, value in batch.items()}
        for start in range(0, size * parts, size)
    ]


def to_batch(generation: Generation, reward_names: list[str], tokenizer: Any) -> Batch:
    return generation.tensors | {PROMPTS: generation.prompts, ROLLOUTS: _rollouts(generation, reward_names, tokenizer)}


def _rollouts(generation: Generation, reward_names: list[str], tokenizer: Any) -> list[Rollout]:
    advantages = generation.tensors["advantages"]
    texts = tokenizer.batch_decode(generation.completion_ids, skip_special_tokens=True)
    graded = zip(
        generation.rows, texts, generation.completion_ids, generation.rewards, advantages.tolist(), strict=True
    )
    return [
        Rollout(row.example, len(row.prompt), text, ids, dict(zip(reward_names, rewards, strict=True)), advantage)
        for row, text, ids, rewards, advantage in graded
    ]


def _is_per_completion(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, Tensor) and value.dim() > 0)
