"""The prefix tree of a group's completions: what each one shares with an earlier one, and what it adds.

    completion 0:  p3 a0 a1 [crop X] b0 b1
    completion 1:  p3 a0 a1 [crop X] c0        adds c0
    completion 2:  p3 a0 a1 [crop Y] d0        adds [crop Y] d0

These are the tokens that the model reads, so each suffix opens with the prompt's last token and lacks its own last.
Only completions in turns share. Single turns soon differ, and each keeps a suffix to itself.
"""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from open_r1.modeling.prompt import Observation, Transcript, generated_mask, observations_of, segments_of


@dataclass(frozen=True)
class Suffix:
    """The tokens that one completion reads in its group's part of a packed sequence."""

    indexes: Tensor  # (tokens that it reads,), counted from the group's first suffix
    shared: int = 0  # the first of those, which an earlier completion has added
    generated: Tensor | None = None  # which of them predict a token that the model wrote; None for all

    @property
    def added(self) -> int:
        return len(self.indexes) - self.shared

    @property
    def predicting(self) -> Tensor:
        return self.indexes if self.generated is None else self.indexes[self.generated]


def separate_suffixes(lengths: Sequence[int]) -> list[Suffix]:
    return list(map(Suffix, torch.arange(sum(lengths)).split(list(lengths))))


def prefix_tree(completions: Sequence[Sequence[int]]) -> list[Suffix]:
    if not any(isinstance(completion, Transcript) for completion in completions):
        return separate_suffixes([len(completion) for completion in completions])
    children: dict[tuple[int, Hashable], int] = {}  # by a token's index and the next token, the next one's index
    suffixes = []
    for completion in completions:
        known, indexes = len(children), [-1]
        for token in (None, *_identities(completion)[:-1]):
            indexes.append(children.setdefault((indexes[-1], token), len(children)))
        generated = torch.tensor(generated_mask(completion), dtype=torch.bool)
        suffixes.append(Suffix(torch.tensor(indexes[1:]), len(generated) - (len(children) - known), generated))
    return suffixes


def added_tokens(completions: Sequence[Sequence[int]]) -> int:
    return sum(suffix.added for suffix in prefix_tree(completions))


def added_observations(completion: Sequence[int], suffix: Suffix) -> list[Observation]:
    """Return the observations among the tokens that the completion adds to the tree."""
    observations = observations_of(completion)
    earlier = itertools.accumulate((len(observation) for _, observation in observations), initial=1)
    return [one for (written, one), read in zip(observations, earlier, strict=False) if written + read >= suffix.shared]


def _identities(completion: Sequence[int]) -> list[Hashable]:
    """Return a completion's tokens, with a digest for each of an observation's, so that one is shared only whole."""
    parts = ([part.digest] * len(part) if isinstance(part, Observation) else part for part in segments_of(completion))
    return [identity for part in parts for identity in part]
