"""Computing the tokens that a completion has and its cache lacks: an observation, or all of one that was preempted."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from open_r1.modeling.families import token_kinds
from open_r1.modeling.prompt import Observation, hashable
from open_r1.sampling.completions import Completion
from open_r1.sampling.decoder_cache import DecoderCache
from open_r1.sharing.config import SharingConfig
from open_r1.sharing.features import FeatureCache
from open_r1.sharing.layers.interface import Tree
from open_r1.sharing.layers.stack import TreePass
from open_r1.sharing.packing import PackedSequence, media_of, run_packed, suffix_positions
from open_r1.sharing.passes import runs_within
from open_r1.sharing.plan import Plan

_FEATURE_BYTES = 0.25e9  # of observations, kept for one batch, so that a crop that recurs meets the tower once


@dataclass
class Extender:
    model: PreTrainedModel
    sharing: SharingConfig
    cache: DecoderCache
    max_tokens_per_pass: int
    frozen_features: FeatureCache | None  # which training uses too

    def __post_init__(self) -> None:
        self._features = FeatureCache(self.sharing.family, _FEATURE_BYTES)
        self._positions_of = functools.partial(self.sharing.family.positions, self.model)

    def catch_up(self, completions: Sequence[Completion]) -> None:
        """Bring each completion's cache up to its newest token. Those with one history are computed once."""
        by_history: dict[Hashable, list[Completion]] = {}
        for one in completions:
            by_history.setdefault((one.prefix, one.cached, hashable(one.transcript)), []).append(one)
        alike = list(by_history.values())
        for run in runs_within([len(first.tokens) - first.cached for first, *_ in alike], self.max_tokens_per_pass):
            states = self._states_after([first for first, *_ in alike[run]])
            members = [(one, own) for same, own in zip(alike[run], states, strict=True) for one in same]
            self.cache.extend([one for one, _ in members], [own for _, own in members])
            for first, *others in alike[run]:
                for other in others:
                    other.origin = first.origin

    def _states_after(self, completions: Sequence[Completion]) -> list[list[Tensor]]:
        """One packed pass, in which each completion's unread tokens continue from its cached ones."""
        tokens, positions, shown = [], [], []
        for one in completions:
            prompt = one.prefix.prompt
            tokens.append(torch.tensor([int(prompt.token_ids[-1]), *one.tokens][one.cached : -1]))
            own = suffix_positions(prompt, one.transcript, self._positions_of)
            positions.append(own[..., one.cached : -1])
            one.origin = (own[..., -1] - len(one.tokens)).flatten().tolist()
            shown += self._unread_observations(one)
        lengths, past_lengths = list(map(len, tokens)), [one.prefix.length + one.cached for one in completions]
        spans = torch.arange(sum(lengths) + sum(past_lengths)).split(lengths + past_lengths)
        paths = [torch.cat(parts) for parts in zip(spans[len(lengths) :], spans, strict=False)]
        plan = Plan(lengths, list(map(len, paths)), torch.cat(paths))
        pieces, features, index = media_of(self.model, self.sharing.family, shown)
        packed = PackedSequence(
            torch.cat(tokens), torch.cat(positions, -1), pieces, features, plan, torch.zeros(0), index
        )

        tree = Tree(plan, token_kinds(self.model.config, packed.token_ids) > 0, past_lengths)
        device, pasts = self.model.get_input_embeddings().weight.device, list(map(self.cache.past, completions))
        attend = TreePass(self.cache.stack, tree, self.sharing.kernel, device, pasts, lengths)
        run_packed(self.model, self.sharing.family, packed, attend)
        return attend.take_states()

    def _unread_observations(self, completion: Completion) -> list[Observation]:
        """Those that the cache lacks, with their features. A frozen tower's stay with the episode, for training."""
        unread, start = [], 0
        segments = [] if completion.episode is None else completion.episode.segments
        for index, segment in enumerate(segments):
            if isinstance(segment, Observation) and start >= completion.cached:
                if self.frozen_features is not None:
                    segments[index] = segment = self.frozen_features.with_features(self.model, segment)
                unread.append(self._features.with_features(self.model, segment))
            start += len(segment)
        return unread
