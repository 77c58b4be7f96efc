"""Computing observations into the cache of the completions that got them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from open_r1.modeling.prompt import Observation
from open_r1.rollout.cache import GroupCache
from open_r1.sharing.attention import run_packed
from open_r1.sharing.packing import PackedSequence, Plan, media_of
from open_r1.sharing.path import SharedPath


@dataclass(frozen=True)
class Extension:
    """An observation, and what it follows.

    The pass takes the turn's last token, which no step has read, and leaves the observation's last to the next step.
    """

    places: list[int]  # in the cache, of the completions that have this history and got this observation
    prompt_length: int
    start: int  # the tokens of the completion before the observation
    last_token: int
    observation: Observation
    positions: Tensor  # `position_ids` of the turn's last token and of the whole observation


def prefill_observations(
    model: PreTrainedModel, path: SharedPath, cache: GroupCache, extensions: Sequence[Extension]
) -> None:
    """One packed pass, in which each observation attends to its completion's cached keys and adds its own."""
    lengths = [len(one.observation) for one in extensions]
    key_lengths = [one.prompt_length + one.start - 1 + len(one.observation) for one in extensions]
    plan = Plan(lengths, key_lengths, torch.arange(sum(key_lengths)))
    on_device = plan.to(model.get_input_embeddings().weight.device)
    views = [[cache.of_completion(place) for place in one.places] for one in extensions]

    def extended(kind: int, layer: int, new: Tensor) -> Tensor:
        parts = []
        for one, copies, added in zip(extensions, views, new[0].split(lengths, dim=1), strict=True):
            end = one.start - 1 + added.size(1)
            for of_prompt, own in (copy[kind] for copy in copies):  # noqa: B007 (any copy serves below)
                own[layer, :, one.start - 1 : end] = added
            parts += [of_prompt[layer, :, : one.prompt_length], own[layer, :, :end]]
        return torch.cat(parts, dim=1).unsqueeze(0).to(new.dtype)

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
        return path.kernel(on_device, query, extended(0, layer, key), extended(1, layer, value), *options)

    tokens = [part for one in extensions for part in (torch.tensor([one.last_token]), one.observation.token_ids[:-1])]
    positions = torch.cat([one.positions[..., :-1] for one in extensions], dim=-1)
    pieces, features, index = media_of(model, path.family, [one.observation for one in extensions])
    packed = PackedSequence(torch.cat(tokens), positions, pieces, features, plan, torch.zeros(0), index)
    run_packed(model, path.family, packed, attend)
