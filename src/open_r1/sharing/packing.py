"""The packed sequence, and the plan that says what attends to what.

A group becomes a prefix, which is its prompt without the last token, and one suffix for each completion:

    p0 p1 p2 | p3 a0 a1 | p3 b0 | ...next group
    prefix     suffix     suffix
    predicts:  a0 a1 a2   b0 b1

The prompt's last token opens every suffix, so each of a suffix's tokens predicts one token of its completion.
A prefix attends to itself. A suffix attends to its prefix and to itself. Nothing is padded.
A prompt that is already prefilled has no prefix in the sequence. Its keys are appended to the sequence's.
"""

import itertools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from transformers import PreTrainedModel

from open_r1.modeling.families import Family, TowerInputs
from open_r1.modeling.prompt import Group, Prompt
from open_r1.sharing.transfers import to_device

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Plan:
    """A packed sequence as segments. A segment's queries are its own tokens; its keys end with those same tokens."""

    query_lengths: list[int]
    key_lengths: list[int]
    # (sum of key_lengths,): each segment's keys in turn, as places in the sequence. None if they are just its tokens.
    key_index: Tensor | None
    is_causal: bool = True
    device: torch.device = _CPU  # of the offsets, where there is no index to go by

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


@dataclass(frozen=True)
class PackedSequence:
    """Groups as one sequence of prefixes and suffixes. Its tensors are on the CPU."""

    token_ids: Tensor  # (tokens,)
    positions: Tensor  # `position_ids` for a batch of one
    pieces: list[TowerInputs]  # of its images and videos, unless their `features` are known
    features: Tensor | None
    plan: Plan
    branch_index: Tensor  # the released name of `suffix_index`

    @property
    def suffix_index(self) -> Tensor:
        """(completion tokens,): the place in the sequence that predicts each, in order."""
        return self.branch_index

    def __len__(self) -> int:
        return len(self.token_ids)


def plan_sequence(shapes: Sequence[tuple[int, Sequence[int]]], prefilled: Container[int] = ()) -> tuple[Plan, Tensor]:
    """The plan and `suffix_index` for groups given as (prompt length, completion lengths).

    The groups whose places are in `prefilled` find their prefixes' keys after the sequence's own, in turn.
    """
    query_lengths, key_lengths, keys, suffixes = [], [], [], []
    end = 0
    appended = sum(
        sum(lengths) + (prompt - 1) * (place not in prefilled) for place, (prompt, lengths) in enumerate(shapes)
    )
    for place, (prompt_length, completion_lengths) in enumerate(shapes):
        prefix = torch.arange(prompt_length - 1) + (appended if place in prefilled else end)
        if place in prefilled:
            appended += len(prefix)
        elif len(prefix):
            end += len(prefix)
            query_lengths.append(len(prefix))
            key_lengths.append(len(prefix))
            keys.append(prefix)
        for length in completion_lengths:
            suffixes.append(torch.arange(end, end + length))
            end += length
            query_lengths.append(length)
            key_lengths.append(len(prefix) + length)
            keys += [prefix, suffixes[-1]]
    return Plan(query_lengths, key_lengths, torch.cat(keys)), torch.cat(suffixes)


def pack(
    model: PreTrainedModel, family: Family, groups: Sequence[Group], prefilled: Container[Prompt] = ()
) -> PackedSequence:
    tokens, positions = [], []
    for group in groups:
        # Always our own positions: the model's stored `rope_deltas` belong to whichever batch it saw last.
        prompt_positions = family.positions(model, group.prompt)
        if group.prompt not in prefilled:
            tokens.append(group.prompt.token_ids[:-1])
            positions.append(prompt_positions[..., :-1])
        for completion in group.completions:
            tokens += [group.prompt.token_ids[-1:], torch.tensor(completion[:-1], dtype=torch.long)]
            positions.append(prompt_positions[..., -1:] + torch.arange(len(completion)))

    with_images = [g.prompt for g in groups if g.prompt.image_inputs and g.prompt not in prefilled]
    known = [prompt.image_features for prompt in with_images if prompt.image_features is not None]
    if known and len(known) == len(with_images):
        pieces, features = [], torch.cat(known, dim=1)
    else:
        pieces, features = [piece for prompt in with_images for piece in family.pieces(model.config, prompt)], None
    shapes = [(len(group.prompt), [len(completion) for completion in group.completions]) for group in groups]
    places = {place for place, group in enumerate(groups) if group.prompt in prefilled}
    return PackedSequence(torch.cat(tokens), torch.cat(positions, -1), pieces, features, *plan_sequence(shapes, places))


PackedRow = PackedSequence  # its released name
plan_row = plan_sequence  # its released name
