"""Computing observations into the cache of the completions that got them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from open_r1.modeling.families import token_kinds
from open_r1.modeling.prompt import Observation
from open_r1.sampling.decoder_cache import DecoderCache
from open_r1.sharing.config import SharingConfig
from open_r1.sharing.layers.interface import Tree
from open_r1.sharing.layers.stack import TreePass
from open_r1.sharing.packing import PackedSequence, media_of, run_packed
from open_r1.sharing.plan import Plan


@dataclass(frozen=True)
class Extension:
    """An observation, and what it follows. The observation's last token is left to the next step."""

    indexes: list[int]  # in the cache, of the completions that have this history and got this observation
    prompt_length: int
    cached: int  # tokens of the completion
    unread: Sequence[int]  # the tokens between those and the observation: at least the turn's last
    observation: Observation
    positions: Tensor  # `position_ids` of the unread tokens and of the whole observation

    @property
    def token_ids(self) -> Tensor:
        return torch.cat([torch.tensor(self.unread), self.observation.token_ids[:-1]])


def prefill_observations(
    model: PreTrainedModel, sharing: SharingConfig, cache: DecoderCache, extensions: Sequence[Extension]
) -> None:
    """One packed pass, in which each observation continues from its completion's states, and updates them."""
    tokens = [one.token_ids for one in extensions]
    lengths, past_lengths = list(map(len, tokens)), [one.prompt_length + one.cached for one in extensions]
    spans = torch.arange(sum(lengths) + sum(past_lengths)).split(lengths + past_lengths)
    paths = [torch.cat(parts) for parts in zip(spans[len(lengths) :], spans, strict=False)]
    plan = Plan(lengths, list(map(len, paths)), torch.cat(paths))
    positions = torch.cat([one.positions[..., :-1] for one in extensions], dim=-1)
    pieces, features, feature_index = media_of(model, sharing.family, [one.observation for one in extensions])
    packed = PackedSequence(torch.cat(tokens), positions, pieces, features, plan, torch.zeros(0), feature_index)

    tree = Tree(plan, token_kinds(model.config, packed.token_ids) > 0, past_lengths)
    pasts = [partial(cache.past, index=one.indexes[0], length=one.cached) for one in extensions]
    attend = TreePass(cache.stack, tree, sharing.kernel, model.get_input_embeddings().weight.device, pasts, lengths)
    run_packed(model, sharing.family, packed, attend)
    for one, length, states in zip(extensions, lengths, attend.take_states(), strict=True):
        for layer, index in itertools.product(set(cache.stack.sources), one.indexes):
            cache.extend(layer, index, one.cached + length, states[layer])
