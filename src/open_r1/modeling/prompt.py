"""A prompt as the model reads it, and a group of completions that share one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Prompt:
    """The processor's output for one row. It stays on the CPU, and is equal only to itself."""

    token_ids: Tensor  # (tokens,), image tokens included
    token_inputs: Mapping[str, Tensor] = field(default_factory=dict)  # each (tokens,), such as modality markers
    image_inputs: Mapping[str, Any] = field(default_factory=dict)  # as for a batch of one; empty without images

    def __len__(self) -> int:
        return len(self.token_ids)


@dataclass(frozen=True)
class Group:
    prompt: Prompt
    completions: Sequence[Sequence[int]]  # each runs through its end token, without padding

    def __post_init__(self) -> None:
        if not self.completions or not all(self.completions):
            raise ValueError("A group needs at least one completion, and a completion at least one token.")
