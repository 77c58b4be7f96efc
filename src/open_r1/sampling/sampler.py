"""The one entry for sampling, in training and in evaluation."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from transformers import PreTrainedModel

from open_r1.modeling.prompt import Group, Prompt
from open_r1.sampling.completions import Completion, Prefix
from open_r1.sampling.decoding import Decoding
from open_r1.sampling.drawing import completion_keys, key_at
from open_r1.sampling.rounds import Written, play_in_rounds
from open_r1.sampling.settings import SamplingSettings, Seeds
from open_r1.sampling.shared import Batch
from open_r1.sampling.unshared import sample_unshared
from open_r1.sharing.config import SharingConfig, evaluating
from open_r1.sharing.features import FeatureCache
from open_r1.sharing.head import project, replaced_forward
from open_r1.sharing.passes import MAX_TOKENS_PER_PASS
from open_r1.sharing.prefill import Prefill
from open_r1.sharing.scoring import Result, run_in_forward
from open_r1.utils.processes import ONE_PROCESS, Processes

if TYPE_CHECKING:  # so that sampling needs only torch and transformers
    from open_r1.tools.episode import Episode

Keys = Sequence[Sequence[int]]  # for each prompt, those of its completions
Members = Sequence[Sequence[Completion]]  # for each prompt, its completions
OnGroup = Callable[[int, Group], None]  # gets a group with its number, as soon as it has ended


@dataclass(frozen=True)
class Sampler:
    settings: SamplingSettings
    sharing: SharingConfig | None
    in_lockstep: bool = False  # weights are sharded, so every rank decodes until all have finished
    fp32_head: bool = False
    max_tokens_per_pass: int = MAX_TOKENS_PER_PASS  # of the prefill
    # On the shared path
    with_entropies: bool = False
    decoding: Decoding = field(default_factory=Decoding)
    on_group: OnGroup | None = None

    @property
    def shares_prompts(self) -> bool:
        return self.sharing is not None and not self.settings.generate_options

    @property
    def keeps_turns(self) -> bool:
        """Whether the cache lasts from turn to turn. Ranks in lockstep could not each compute their observations."""
        return self.shares_prompts and not self.in_lockstep

    @torch.no_grad()
    def sample(
        self,
        model: nn.Module,
        prompts: Sequence[Prompt],
        count: int,
        seeds: Seeds = None,
        prefills: Mapping[Prompt, Prefill] | None = None,
    ) -> list[Group]:
        """Sample `count` completions of each prompt, from a model that went through `prepare_model`.

        With a seed for each prompt, its completions do not depend on the other prompts. A prompt in `prefills` is
        not computed again.
        """
        keys = completion_keys(len(prompts), count, self.settings, seeds)
        return self._in_forward(model, lambda bare: self._sample(bare, prompts, keys, prefills))

    @torch.no_grad()
    def play(
        self,
        model: nn.Module,
        groups: Sequence[Sequence[Episode]],
        seeds: Seeds = None,
        prefills: Mapping[Prompt, Prefill] | None = None,
        features: FeatureCache | None = None,
    ) -> None:
        """Play episodes to their ends, as `sample` would sample. Those of a group have one prompt.

        Each draws by its length so far, so that it is the same on every path, and whenever its tools answer.
        """
        if self.keeps_turns:
            self.finish(model, self.start_episodes(groups, seeds), prefills=prefills, features=features)
        else:
            key_of = self._keys_of(groups, seeds)
            self._in_forward(model, lambda bare: self._play_in_rounds(bare, key_of))

    # On the shared path, sampling can be taken in two halves, with updates of the weights between.

    def start(self, prompts: Sequence[Prompt], count: int, seeds: Seeds) -> Members:
        return self._members(prompts, completion_keys(len(prompts), count, self.settings, seeds))

    def start_episodes(self, groups: Sequence[Sequence[Episode]], seeds: Seeds) -> Members:
        key_of = self._keys_of(groups, seeds)
        prefixes = {episode.prompt: Prefix(episode.prompt) for episode in key_of}
        return [
            [Completion(prefixes[one.prompt], key_of[one], one.limits.tokens, one) for one in own] for own in groups
        ]

    @torch.no_grad()
    def finish(
        self,
        model: nn.Module,
        due: Members,
        ahead: Sequence[Members] = (),
        weights_step: int | None = None,
        prefills: Mapping[Prompt, Prefill] | None = None,
        features: FeatureCache | None = None,
    ) -> list[Group]:
        """Sample what is `due` to its end. What is `ahead` goes on meanwhile, from the tokens that it has."""
        later = [list(itertools.chain(*members)) for members in ahead] or [[]]
        options: dict[str, Any] = {"weights_step": weights_step, "prefills": prefills or {}, "features": features}
        options |= {"ahead": list(itertools.chain(*later)), "next_due": later[0]}
        return self._in_forward(model, lambda bare: self._decode(bare, due, **options))

    def _keys_of(self, groups: Sequence[Sequence[Episode]], seeds: Seeds) -> dict[Episode, int]:
        keys = completion_keys(len(groups), max(map(len, groups)), self.settings, seeds)
        return {one: key for pair in zip(groups, keys, strict=True) for one, key in zip(*pair, strict=False)}

    def _in_forward(self, model: nn.Module, computation: Callable[[PreTrainedModel], Result]) -> Result:
        def with_head(bare: PreTrainedModel) -> Result:
            head = bare.get_output_embeddings()
            with replaced_forward(head, partial(project, head, fp32=self.fp32_head)):
                return computation(bare)

        with evaluating(model):
            return run_in_forward(model, with_head)

    def _sample(
        self, model: PreTrainedModel, prompts: Sequence[Prompt], keys: Keys, prefills: Mapping[Prompt, Prefill] | None
    ) -> list[Group]:
        if not self.shares_prompts:
            return sample_unshared(model, prompts, keys, self.settings, self.in_lockstep)
        return self._decode(model, self._members(prompts, keys), prefills=prefills or {})

    def _members(self, prompts: Sequence[Prompt], keys: Keys) -> Members:
        prefixes = {prompt: Prefix(prompt) for prompt in prompts}
        return [
            [Completion(prefixes[prompt], key, self.settings.room_after(prompt)) for key in own]
            for prompt, own in zip(prompts, keys, strict=True)
        ]

    def _decode(self, model: PreTrainedModel, members: Members, **options: Any) -> list[Group]:
        numbers = {completion: number for number, own in enumerate(members) for completion in own}
        unfinished, groups = list(map(len, members)), dict[int, Group]()

        def on_end(completion: Completion) -> None:
            unfinished[number := numbers[completion]] -= 1
            if not unfinished[number]:
                groups[number] = _as_group(members[number])
                if self.on_group is not None:
                    self.on_group(number, groups[number])

        for completion in numbers:
            if completion.is_over:  # while it was ahead
                on_end(completion)
        assert self.sharing is not None
        options |= {"in_lockstep": self.in_lockstep, "with_entropies": self.with_entropies, "fp32_head": self.fp32_head}
        given = model, self.sharing, self.settings, list(numbers), self.max_tokens_per_pass
        self.decoding.decode(Batch(*given, on_end=on_end, **options))
        return [groups[number] for number in range(len(members))]

    def _play_in_rounds(self, model: PreTrainedModel, key_of: Mapping[Episode, int]) -> None:
        ranks = Processes(dist.get_rank(), dist.get_world_size()) if self.in_lockstep else ONE_PROCESS

        def write(playing: Sequence[Episode], histories: Sequence[Prompt]) -> list[Written]:
            # Ranks in lockstep must make the same calls, so one with fewer episodes repeats a prompt.
            counts, limits = zip(*ranks.gather((len(playing), [one.turn_limit for one in playing])), strict=True)
            spare, limit = max(counts) - len(playing), max(itertools.chain(*limits))
            keys = [[key_at(key_of[one], one.length)] for one in playing] + [[0]] * spare
            sampler = replace(self, settings=replace(self.settings, max_new_tokens=limit), on_group=None)
            sampled = sampler._sample(model, [*histories, *[next(iter(key_of)).prompt] * spare], keys, None)
            return [
                Written(one.completions[0], one.log_probs[0] if one.log_probs else ())
                for one in sampled[: len(playing)]
            ]

        play_in_rounds(list(key_of), write, ranks.gather)


def played_group(episodes: Sequence[Episode]) -> Group:
    return Group(episodes[0].prompt, [episode.transcript for episode in episodes], **_by_token(episodes))


def _as_group(members: Sequence[Completion]) -> Group:
    if episodes := [one.episode for one in members if one.episode is not None]:
        return played_group(episodes)
    return Group(members[0].prefix.prompt, [one.tokens for one in members], **_by_token(members))


def _by_token(members: Sequence[Completion] | Sequence[Episode]) -> dict[str, Any]:
    """Collect what the sampler has kept for each token."""
    names = (name for name in ("log_probs", "entropies", "drawn_at") if getattr(members[0], name))
    return {name: [getattr(one, name) for one in members] for name in names}
