"""The packed row, and the plan that says what attends to what.

A group becomes a trunk, which is its prompt without the last token, and one branch for each completion:

    p0 p1 p2 | p3 a0 a1 | p3 b0 | ...next group
    trunk      branch     branch
    predicts:  a0 a1 a2   b0 b1

The prompt's last token opens every branch, so each of a branch's tokens predicts one token of its completion.
A trunk attends to itself. A branch attends to its trunk and to itself. Nothing is padded.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from open_r1.modeling.families import Family
from open_r1.modeling.prompt import Group


@dataclass(frozen=True)
class Plan:
    """The row as segments. A segment's queries are its own tokens; its keys end with those same tokens."""

    query_lengths: list[int]
    key_lengths: list[int]
    key_index: Tensor  # (sum of key_lengths,): each segment's keys in turn, as places in the row

    @cached_property
    def query_offsets(self) -> Tensor:
        return self._offsets(self.query_lengths)

    @cached_property
    def key_offsets(self) -> Tensor:
        return self._offsets(self.key_lengths)

    def _offsets(self, lengths: list[int]) -> Tensor:
        return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=self.key_index.device)


@dataclass(frozen=True)
class PackedRow:
    inputs: dict[str, Any]  # the backbone's arguments, for a batch of one
    plan: Plan
    branch_index: Tensor  # (completion tokens,): the place in the row that predicts each, in order


def plan_row(shapes: Sequence[tuple[int, Sequence[int]]], device: torch.device) -> tuple[Plan, Tensor]:
    """The plan and `branch_index` for groups given as (prompt length, completion lengths)."""
    query_lengths, key_lengths, keys, branches = [], [], [], []
    end = 0
    for prompt_length, completion_lengths in shapes:
        trunk = torch.arange(end, end + prompt_length - 1)
        end += len(trunk)
        if len(trunk):
            query_lengths.append(len(trunk))
            key_lengths.append(len(trunk))
            keys.append(trunk)
        for length in completion_lengths:
            branches.append(torch.arange(end, end + length))
            end += length
            query_lengths.append(length)
            key_lengths.append(len(trunk) + length)
            keys += [trunk, branches[-1]]
    return Plan(query_lengths, key_lengths, torch.cat(keys).to(device)), torch.cat(branches).to(device)


def pack(model: PreTrainedModel, family: Family, groups: Sequence[Group]) -> PackedRow:
    device = model.get_input_embeddings().weight.device
    tokens, positions = [], []
    for group in groups:
        # Always our own positions: the model's stored `rope_deltas` belong to whichever batch it saw last.
        prompt_positions = family.positions(model, group.prompt)
        tokens.append(group.prompt.token_ids[:-1])
        positions.append(prompt_positions[..., :-1])
        for completion in group.completions:
            tokens += [group.prompt.token_ids[-1:], torch.tensor(completion[:-1], dtype=torch.long)]
            positions.append(prompt_positions[..., -1:] + torch.arange(len(completion)))

    inputs = {"input_ids": torch.cat(tokens).unsqueeze(0), "position_ids": torch.cat(positions, dim=-1)}
    images = [group.prompt.image_inputs for group in groups if group.prompt.image_inputs]
    for name in images[0] if images else ():
        inputs[name] = torch.cat([image[name] for image in images], dim=family.image_axis)
    plan, branch_index = plan_row([(len(g.prompt), [len(c) for c in g.completions]) for g in groups], device)
    return PackedRow({name: tensor.to(device) for name, tensor in inputs.items()}, plan, branch_index)
