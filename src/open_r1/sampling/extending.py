"""Computing the tokens that a completion has and its cache lacks: an observation, or all of one that was preempted."""

import functools
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from open_r1.modeling.families import token_kinds
from open_r1.modeling.prompt import Observation, hashable
from open_r1.modeling.spill import Spill
from open_r1.sampling.completions import Completion
from open_r1.sampling.decoder_cache import DecoderCache
from open_r1.sharing.config import SharingConfig
from open_r1.sharing.features import FeatureCache
from open_r1.sharing.layers.interface import Tree
from open_r1.sharing.layers.stack import TreePass
from open_r1.sharing.packing import PackedSequence, media_of, observations_from, run_packed, suffix_positions
from open_r1.sharing.passes import runs_within
from open_r1.sharing.plan import Plan
from open_r1.sharing.transfers import device_of


@dataclass
class Extender:
    model: PreTrainedModel
    sharing: SharingConfig
    cache: DecoderCache
    max_tokens_per_pass: int
    frozen_features: FeatureCache | None  # which training uses too

    def __post_init__(self) -> None:
        self._features = self.frozen_features or FeatureCache(self.sharing.family, max_bytes=0)
        self._until_the_update = Spill()  # for the features of a tower that is trained. An episode may last longer
        self._positions_of = functools.partial(self.sharing.family.positions, self.model)

    def catch_up(self, completions: Sequence[Completion]) -> None:
        """Bring each completion's cache up to its newest token. Those with one history are computed once."""
        by_history: dict[Hashable, list[Completion]] = {}
        for one in completions:
            key = one.prefix, one.cached, self._next_bookmark(one), hashable(one.transcript)
            by_history.setdefault(key, []).append(one)
        alike = list(by_history.values())
        for run in runs_within([len(first.tokens) - first.cached for first, *_ in alike], self.max_tokens_per_pass):
            states = self._states_after([first for first, *_ in alike[run]])
            members = [(one, own) for same, own in zip(alike[run], states, strict=True) for one in same]
            for one, own in members:
                if (bookmark := self._next_bookmark(one)) is not None:
                    self.cache.set_bookmark(one, bookmark, own)
            self.cache.extend([one for one, _ in members], [own for _, own in members])
            for first, *others in alike[run]:
                for other in others:
                    other.origin = first.origin

    def _next_bookmark(self, completion: Completion) -> int | None:
        """Where to save the recurrent states, if now: before the unread image that a window will drop first."""
        episode = completion.episode
        if episode is None or episode.window is None or completion.bookmark or not self.cache.stack.has_delta_nets:
            return None
        starts = zip(itertools.accumulate(map(len, episode.context), initial=1), episode.context, strict=False)
        with_images = (start for start, part in starts if isinstance(part, Observation) and part.image_inputs)
        return next((start for start in with_images if start >= completion.cached), None)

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
        counts, paths = [], []  # of the plan's segments. A bookmark ends one, since each leaves a state
        for one, own, past in zip(completions, spans, spans[len(lengths) :], strict=False):
            bookmark = (self._next_bookmark(one) or one.cached) - one.cached
            for start, end in itertools.pairwise(sorted({0, bookmark, len(own)})):
                counts.append(end - start)
                paths.append(torch.cat([past, own[:end]]))
        plan = Plan(counts, list(map(len, paths)), torch.cat(paths))
        pieces, features, index = media_of(self.model, self.sharing.family, shown)
        packed = PackedSequence(
            torch.cat(tokens), torch.cat(positions, -1), pieces, features, plan, torch.zeros(0), index
        )

        # A later context may go on from any of these tokens, and a sliding layer then needs the keys before that.
        tree = Tree(plan, token_kinds(self.model.config, packed.token_ids) > 0, past_lengths, keeps_all_keys=True)
        device, pasts = device_of(self.model), list(map(self.cache.past, completions))
        attend = TreePass(self.cache.stack, tree, self.sharing.kernel, device, pasts, lengths)
        run_packed(self.model, self.sharing.family, packed, attend)
        return attend.take_states()

    def _unread_observations(self, completion: Completion) -> list[Observation]:
        """Those whose images the cache lacks, with their features. The tower sees each image once in a batch."""
        if (episode := completion.episode) is None:
            return []
        unread = observations_from(completion.transcript, completion.cached)
        spill = self._until_the_update if self.frozen_features is None else episode.encoder.spill
        return [self._features.with_features(self.model, one, spill) for one in unread]
