"""The plan of a packed sequence's attention: its segments, and the keys that each one sees."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from open_r1.sharing.transfers import to_device

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Plan:
    """A packed sequence as segments. A segment's queries are its own tokens; its keys end with those same tokens."""

    query_lengths: list[int]
    key_lengths: list[int]
    # (sum of key_lengths,): each segment's keys in turn, as indexes in the sequence. None if they are just its tokens.
    key_index: Tensor | None
    is_causal: bool = True
    device: torch.device = _CPU  # of the offsets, where there is no index to go by
    window: int | None = None  # a query sees at most `window` − 1 keys before its own

    @classmethod
    def bidirectional(cls, lengths: list[int]) -> "Plan":
        """Segments that each see all of themselves and nothing else, as a vision tower's frames and windows do."""
        return cls(lengths, lengths, None, is_causal=False)

    @cached_property
    def max_lengths(self) -> tuple[int, int]:
        """The most queries in a segment, and the most keys."""
        return max(self.query_lengths), max(self.key_lengths)

    @cached_property
    def query_offsets(self) -> Tensor:
        return self._offsets(self.query_lengths)

    @cached_property
    def key_offsets(self) -> Tensor:
        return self.query_offsets if self.key_index is None else self._offsets(self.key_lengths)

    def gather(self, by_token: Tensor, dim: int) -> Tensor:
        """Each segment's keys, or values, in turn."""
        return by_token if self.key_index is None else by_token.index_select(dim, self.key_index)

    def to(self, device: torch.device) -> "Plan":
        key_index = None if self.key_index is None else to_device(self.key_index, device)
        return replace(self, key_index=key_index, device=device)

    def _offsets(self, lengths: list[int]) -> Tensor:
        device = self.device if self.key_index is None else self.key_index.device
        return to_device(torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32), device)


# (plan, query, key, value, scale, dropout) -> output. Inputs are (1, heads, tokens, head size), and the output is
# (1, tokens, heads, head size).
Kernel = Callable[[Plan, Tensor, Tensor, Tensor, float | None, float], Tensor]
