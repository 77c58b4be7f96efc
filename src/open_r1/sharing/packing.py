"""The packed row, and the plan that says what attends to what.

A group becomes a trunk, which is its prompt without the last token, and one branch for each completion:

    p0 p1 p2 | p3 a0 a1 | p3 b0 | ...next group
    trunk      branch     branch
    predicts:  a0 a1 a2   b0 b1

The prompt's last token opens every branch, so each of a branch's tokens predicts one token of its completion.
A trunk attends to itself. A branch attends to its trunk and to itself. Nothing is padded.
A prompt that is already prefilled has no trunk in the row. Its keys are appended to the row's.
"""

import itertools
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from open_r1.modeling.families import Family
from open_r1.modeling.prompt import Group, Prompt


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


def plan_row(
    shapes: Sequence[tuple[int, Sequence[int]]], device: torch.device, prefilled: Container[int] = ()
) -> tuple[Plan, Tensor]:
    """The plan and `branch_index` for groups given as (prompt length, completion lengths).

    The groups whose places are in `prefilled` find their trunks' keys after the row's own, in turn.
    """
    query_lengths, key_lengths, keys, branches = [], [], [], []
    end = 0
    appended = sum(sum(own) + (prompt - 1) * (place not in prefilled) for place, (prompt, own) in enumerate(shapes))
    for place, (prompt_length, completion_lengths) in enumerate(shapes):
        trunk = torch.arange(prompt_length - 1) + (appended if place in prefilled else end)
        if place in prefilled:
            appended += len(trunk)
        elif len(trunk):
            end += len(trunk)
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


def pack(
    model: PreTrainedModel, family: Family, groups: Sequence[Group], prefilled: Container[Prompt] = ()
) -> PackedRow:
    device = model.get_input_embeddings().weight.device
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

    inputs = {
        "input_ids": torch.cat(tokens).unsqueeze(0).to(device),
        "position_ids": torch.cat(positions, -1).to(device),
    }
    with_images = [g.prompt for g in groups if g.prompt.image_inputs and g.prompt not in prefilled]
    shapes = [(len(group.prompt), [len(own) for own in group.completions]) for group in groups]
    places = {place for place, group in enumerate(groups) if group.prompt in prefilled}
    return PackedRow(inputs | _image_inputs(with_images, family, device), *plan_row(shapes, device, places))


def _image_inputs(prompts: Sequence[Prompt], family: Family, device: torch.device) -> dict[str, Any]:
    features = [prompt.image_features for prompt in prompts if prompt.image_features is not None]
    if features and len(features) == len(prompts):
        last, *earlier = map(family.wrap_features, torch.cat(features, dim=1).to(device))
        output = SimpleNamespace(pooler_output=last, deepstack_features=earlier)
        return {"mm_encoder_outputs": {"image": output}}
    return {
        name: torch.cat([prompt.image_inputs[name] for prompt in prompts], dim=family.image_axis).to(device)
        for name in (prompts[0].image_inputs if prompts else ())
    }
