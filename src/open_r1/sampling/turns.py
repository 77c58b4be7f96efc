"""Decoding episodes of several turns on one cache, so that no token and no image is computed twice.

A completion whose turn ends keeps its slot while its tools run, and the others go on decoding. Its observation is
then computed into the cache, and it joins the next step, whichever turn the others are at.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from open_r1.modeling.families import token_kinds
from open_r1.modeling.prompt import Observation
from open_r1.sampling.completions import TurnCompletions
from open_r1.sampling.decoder_cache import DecoderCache
from open_r1.sampling.layers import quick_layers
from open_r1.sampling.shared import EagerTurnSteps, RecordedTurnSteps, start_decoding, tokens_between_looks
from open_r1.sharing.config import SharingConfig
from open_r1.sharing.features import FeatureCache
from open_r1.sharing.layers.interface import Tree
from open_r1.sharing.layers.stack import TreePass
from open_r1.sharing.packing import PackedSequence, media_of, run_packed
from open_r1.sharing.passes import runs_within
from open_r1.sharing.plan import Plan
from open_r1.sharing.prefill import Prefill

if TYPE_CHECKING:
    from open_r1.sampling.sampler import Sampler
    from open_r1.tools.episode import Episode

_TAIL = 48  # of a running turn: enough to hold a call's closing tag and what was written since the last look
_SECONDS_FOR_QUICK_TOOLS = 0.005  # waited once, so that calls that were made together are computed together


@dataclass(eq=False)
class _Slot:
    episode: Episode | None  # None fills a group up
    last_position: Tensor  # of the token before the current turn
    is_writing: bool = True
    ran_on: bool = False  # steps have read past the end of its last turn, which was cut

    @property
    def is_over(self) -> bool:
        return self.episode is None or self.episode.is_over


@dataclass
class TurnDecoder:
    sampler: Sampler
    model: PreTrainedModel
    features: FeatureCache | None = None  # a frozen tower's, which training uses too
    _seen: dict[Observation, Observation] = field(default_factory=dict)  # each with its features

    def decode(self, groups: Sequence[Sequence[Episode]], prefills: Sequence[Prefill], draws: Tensor) -> None:
        """Play every episode to its end. `draws` is (tokens, completions), with groups filled up to one size."""
        size, device = draws.size(1) // len(groups), prefills[0].last_state.device
        self._start(groups, prefills, pad(draws, (0, 0, 0, 1)))
        self._slots = [
            _Slot(episode, prefill.last_position.cpu())
            for group, prefill in zip(groups, prefills, strict=True)
            for episode in [*group, *[None] * (size - len(group))]
        ]
        interval = tokens_between_looks(device)
        with quick_layers(self.model):
            while True:
                longest = self._end_turns()
                observed = self._collect_observations()
                if not (alive := [index for index, slot in enumerate(self._slots) if not slot.is_over]):
                    return
                if not (observed or any(self._slots[index].is_writing for index in alive)):
                    continue
                has_moved = self._cache.reserve(max([longest, *(one.length for one in observed.values())]) + interval)
                self._extend(observed)
                if observed or has_moved:
                    self._steps.refresh(has_moved)
                self._steps.shed(alive, tokens_left=self.sampler.settings.max_new_tokens - longest)
                if len(self._completions) < len(self._slots):
                    self._slots = [self._slots[index] for index in alive]
                for _ in range(interval):
                    self._step()

    def _start(self, groups: Sequence[Sequence[Episode]], prefills: Sequence[Prefill], draws: Tensor) -> None:
        sampler, model, prompts = self.sampler, self.model, [group[0].prompt for group in groups]
        settings, device, recording = sampler.settings, prefills[0].last_state.device, None
        if sampler.decoding.records(model, device, settings.max_new_tokens, in_lockstep=False):
            with sampler.decoding.falling_back():
                recording = sampler.decoding.recording(model, prompts, prefills, settings, sampler.fp32_head)

        def completions(*arguments: Any) -> TurnCompletions:
            self._completions = TurnCompletions(*arguments)
            self._completions.limit_first_turn(max(group[0].turn_limit for group in groups))
            return self._completions

        on_tensor_cores = recording is not None and device.type == "cuda"
        options = sampler.with_entropies, on_tensor_cores, completions
        self._cache = start_decoding(model, prompts, prefills, draws, settings, *options)[1]
        self._eager = EagerTurnSteps(model, self._completions, self._cache)
        self._steps: EagerTurnSteps | RecordedTurnSteps = self._eager
        if recording is not None:
            self._steps = RecordedTurnSteps(*recording, self._completions, self._cache)

    def _step(self) -> None:
        """If recording fails, the batch goes on eagerly. It cannot start again, since its tools have run."""
        if self._steps is not self._eager:
            with self.sampler.decoding.falling_back():
                self._steps.step()
                return
            self._steps = self._eager
        self._eager.step()

    def _end_turns(self) -> int:
        """Hand each turn that has ended to its episode. Returns the length of the longest that is still running."""
        lengths, started = [0], []
        states = self._completions.state(_TAIL)
        for index, (slot, (length, is_running, tail)) in enumerate(zip(self._slots, states, strict=True)):
            if (episode := slot.episode) is None or not slot.is_writing:
                continue
            turn = functools.partial(self._completions.tokens, index, span := slice(episode.length, length))
            if is_running and not episode.runs_past_a_call(tail, turn):
                lengths.append(length)
                continue
            episode.end_turn(turn(), *self._completions.scores(index, span))
            self._completions.is_running[index] = slot.is_writing = False
            slot.ran_on = episode.length < length
            started += [episode.response] if episode.response else []
        wait(started, _SECONDS_FOR_QUICK_TOOLS)
        return max(lengths)

    def _collect_observations(self) -> dict[int, Episode]:
        """By index, the episodes that have just got an observation. It waits for one only if nothing can decode."""
        episodes = {index: slot.episode for index, slot in enumerate(self._slots) if slot.episode is not None}
        waiting = {index: episode.response for index, episode in episodes.items() if episode.response is not None}
        if not any(self._slots[index].is_writing for index in episodes):
            wait(waiting.values(), return_when=FIRST_COMPLETED)
        answered = {index: episodes[index] for index, response in waiting.items() if response.done()}
        return {index: episode for index, episode in answered.items() if episode.observe(self._with_features)}

    def _with_features(self, observation: Observation) -> Observation:
        """Give an observation a frozen tower's features. Equal observations become one object, so it sees them once."""
        if observation not in self._seen:
            attach = self.features and self.features.with_features
            self._seen[observation] = attach(self.model, observation) if attach else observation
        return self._seen[observation]

    def _extend(self, observed: dict[int, Episode]) -> None:
        sharing = self.sampler.sharing
        assert sharing is not None
        by_history: dict[Any, Extension] = {}
        for index, episode in observed.items():
            slot, (turn, observation) = self._slots[index], episode.last_exchange
            unread, start = self._unread(slot, episode), episode.length - len(observation)
            within = sharing.family.positions(self.model, observation) + 1
            before = torch.arange(1 - len(unread), 1).expand(*within.shape[:-1], -1)
            positions = slot.last_position + len(turn) + torch.cat([before, within], dim=-1)
            shown = self._embedded(observation)
            extension = Extension([], len(episode.prompt), start - len(unread), unread, shown, positions)
            by_history.setdefault((episode.prompt, *episode.segments), extension).indexes.append(index)
            slot.last_position, slot.is_writing = positions[..., -1:], True
            self._completions.resume(index, start, observation.token_ids, positions[..., -1], episode.turn_limit)
        extensions = list(by_history.values())
        for run in runs_within([len(one.token_ids) for one in extensions], self.sampler.max_tokens_per_pass):
            prefill_observations(self.model, sharing, self._cache, extensions[run])

    def _unread(self, slot: _Slot, episode: Episode) -> Sequence[int]:
        """The tokens before an observation that the cache lacks. A recurrent state that ran on reads its turn again."""
        turn = episode.last_exchange[0]
        if self._cache.can_go_back or not slot.ran_on:
            return turn[-1:]
        earlier = [part for part in episode.segments[-3:-2] if isinstance(part, Observation)]
        return [*(int(observation.token_ids[-1]) for observation in earlier), *turn]

    @functools.cached_property
    def _embedded(self) -> Callable[[Observation], Observation]:
        """Gives an observation its features for this batch alone, so that a crop that recurs meets the tower once."""
        sharing = self.sampler.sharing
        assert sharing is not None
        return functools.cache(functools.partial(FeatureCache(sharing.family, 0).with_features, self.model))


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
