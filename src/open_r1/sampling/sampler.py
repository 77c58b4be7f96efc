"""The one entry for sampling, in training and in evaluation."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedModel

from open_r1.modeling.prompt import Group, Prompt
from open_r1.sampling.decoding import Decoding
from open_r1.sampling.drawing import draw_ahead
from open_r1.sampling.rounds import Written, play_in_rounds
from open_r1.sampling.settings import SamplingSettings, Seeds
from open_r1.sampling.turns import TurnDecoder
from open_r1.sampling.unshared import sample_unshared
from open_r1.sharing.config import SharingConfig, evaluating
from open_r1.sharing.features import FeatureCache
from open_r1.sharing.head import project, replaced_forward
from open_r1.sharing.passes import MAX_TOKENS_PER_PASS, runs_within
from open_r1.sharing.prefill import Prefill, prefill
from open_r1.sharing.scoring import Result, run_in_forward
from open_r1.utils.processes import ONE_PROCESS, Processes

if TYPE_CHECKING:  # so that sampling needs only torch and transformers
    from open_r1.tools.episode import Episode


@dataclass(frozen=True)
class Sampler:
    settings: SamplingSettings
    sharing: SharingConfig | None
    in_lockstep: bool = False  # weights are sharded, so every rank decodes until all have finished
    fp32_head: bool = False
    max_tokens_per_pass: int = MAX_TOKENS_PER_PASS  # of the prefill
    with_entropies: bool = False  # on the shared path
    decoding: Decoding = field(default_factory=Decoding)  # likewise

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
        draws = draw_ahead(len(prompts), count, self.settings, seeds)
        return self._in_forward(model, lambda bare: self._sample(bare, prompts, draws, seeds, prefills))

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
        draws = draw_ahead(len(groups), max(map(len, groups)), self.settings, seeds)

        def computation(bare: PreTrainedModel) -> None:
            if not self.keeps_turns:
                return self._play_in_rounds(bare, groups, draws)
            ready = self._prefill(bare, [group[0].prompt for group in groups], prefills)
            TurnDecoder(self, bare, features).decode(groups, ready, draws)

        self._in_forward(model, computation)

    def _in_forward(self, model: nn.Module, computation: Callable[[PreTrainedModel], Result]) -> Result:
        def with_head(bare: PreTrainedModel) -> Result:
            head = bare.get_output_embeddings()
            with replaced_forward(head, partial(project, head, fp32=self.fp32_head)):
                return computation(bare)

        with evaluating(model):
            return run_in_forward(model, with_head)

    def _sample(
        self,
        model: PreTrainedModel,
        prompts: Sequence[Prompt],
        draws: Tensor,
        seeds: Seeds = None,
        prefills: Mapping[Prompt, Prefill] | None = None,
    ) -> list[Group]:
        count = draws.size(1) // len(prompts)
        if not self.shares_prompts:
            return sample_unshared(model, prompts, count, self.settings, self.in_lockstep, seeds, draws)
        options = self.settings, self.in_lockstep, self.with_entropies, self.fp32_head
        groups: list[Group] = []
        while batch := prompts[len(groups) :][: self.decoding.max_prompts]:
            own_draws = draws[:, len(groups) * count :][:, : len(batch) * count]
            # Ranks in lockstep could not each start again.
            with nullcontext() if self.in_lockstep else self.decoding.splitting(len(batch)):
                groups += self.decoding.decode(model, batch, self._prefill(model, batch, prefills), own_draws, *options)
        return groups

    def _play_in_rounds(self, model: PreTrainedModel, groups: Sequence[Sequence[Episode]], draws: Tensor) -> None:
        by_group = pad(draws, (0, 0, 0, len(draws))).T.unflatten(0, (len(groups), -1))
        draws_of = {
            episode: own
            for group, members in zip(groups, by_group, strict=True)
            for episode, own in zip(group, members, strict=False)
        }
        ranks = Processes(dist.get_rank(), dist.get_world_size()) if self.in_lockstep else ONE_PROCESS

        def write(playing: Sequence[Episode], histories: Sequence[Prompt]) -> list[Written]:
            # Ranks in lockstep must make the same calls, so one with fewer episodes repeats a prompt.
            counts, limits = zip(*ranks.gather((len(playing), [one.turn_limit for one in playing])), strict=True)
            spare, limit = max(counts) - len(playing), max(itertools.chain(*limits))
            own = [draws_of[one][one.length :][:limit] for one in playing] + [draws[:limit, 0]] * spare
            sampler = replace(self, settings=replace(self.settings, max_new_tokens=limit))
            sampled = sampler._sample(model, [*histories, *[groups[0][0].prompt] * spare], torch.stack(own, dim=1))
            return [(one.completions[0], one.log_probs[0] if one.log_probs else ()) for one in sampled[: len(playing)]]

        play_in_rounds(list(draws_of), write, ranks.gather)

    def _prefill(
        self, model: PreTrainedModel, prompts: Sequence[Prompt], prefills: Mapping[Prompt, Prefill] | None
    ) -> list[Prefill]:
        sharing, ready = self.sharing, dict(prefills or {})
        assert sharing is not None
        missing = [prompt for prompt in dict.fromkeys(prompts) if prompt not in ready]
        # Ranks in lockstep must make the same number of calls, whatever their prompts.
        budget = sys.maxsize if self.in_lockstep else self.max_tokens_per_pass
        for run in runs_within([len(prompt) for prompt in missing], budget):
            ready.update(zip(missing[run], prefill(model, missing[run], sharing), strict=True))
        return [ready[prompt] for prompt in prompts]
