"""The part that samples a batch's completions. `local_sampler.py` and `vllm_sampler.py` give it their engines."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import torch

from open_r1.modeling.parameters import has_dropout
from open_r1.modeling.prompt import Group, Prompt, by_prompt
from open_r1.rl.context import StepContext
from open_r1.rl.policy import Policy
from open_r1.rl.types import Trajectory, TrajectoryGroup, trajectories_of
from open_r1.runs.model_setup import half_dtype
from open_r1.runs.setup import RunSetup
from open_r1.runs.summary import largest_sampler_gap
from open_r1.sampling.sampler import OnGroup, played_group
from open_r1.sampling.settings import SamplingSettings, Seeds
from open_r1.tools.episode import Episode

logger = logging.getLogger(__name__)

OnEnd = Callable[[TrajectoryGroup], None]
Part = tuple[TrajectoryGroup, Sequence[Trajectory]]  # those of a group's completions that have one prompt
Draw = Callable[[Any, Any, Sequence[Part]], list[Group]]  # (sampler, model, parts)


@dataclass(eq=False)
class Flight:
    """A batch whose sampling may outlast updates of the weights."""

    groups: list[TrajectoryGroup]
    # Where the plain run samples it, which decides its seeds
    step: int
    earlier_batches: int  # in that step

    environments: list[Any] = field(default_factory=list)  # that are open
    started: Any = None  # the sampler's own record of it


class RolloutSampler:
    """Samples a batch's completions.

    A subclass refuses what it can in its constructor, before any weights load, and gives `sampler` and `weights`.
    """

    sampler: Any  # a `Sampler`, or a `VLLMSampler`
    is_vllm = False
    keeps_entropies = False  # set while completions may go unscored
    most_batches: int | None = None  # that are worth having in flight
    _metric_prefix = "sampler"
    _name = "the sampler"
    _last_warned_step = -1

    def __init__(self, run: RunSetup, sampling: SamplingSettings, model: Any) -> None:
        self._run = run

    def connect(self, context: StepContext, policy: Policy, sampling: SamplingSettings) -> None:
        """Make `sampler`, once the weights have loaded."""
        self._context, self._policy = context, policy

    def weights(self) -> AbstractContextManager[Any]:
        """Give the model that `sampler` samples from, with the current weights."""
        raise NotImplementedError

    def holding_weights(self) -> AbstractContextManager[Any]:
        """Hold the weights for several uses of `weights`, between which they must stay the same."""
        return nullcontext()

    @property
    def has_whole_tower(self) -> bool:
        return not self._run.backend.shards_weights

    def describe(self) -> dict[str, Any]:
        """Return the settings in force, for the run's summary."""
        settings = asdict(self.sampler.settings)
        settings |= self._run.interaction.describe() if self._run.interaction else {}
        if self._run.options.max_staleness:
            settings["max_staleness"] = self._run.options.max_staleness
        return {"engine": "vLLM" if self.is_vllm else "transformers", **settings.pop("generate_options"), **settings}

    def start(self) -> None:
        """Prepare for training, once the backend has wrapped the model."""

    def report(self, metrics: dict[str, float]) -> None:
        """Report a micro-batch's metrics, and warn if they show that the samples are off the policy."""
        prefix = self._metric_prefix
        has_gap = not math.isnan(metrics.get(f"{prefix}/logprob_gap_max", math.nan))  # unless no token was scored
        if has_gap:
            self._warn_of_gap(metrics[f"{prefix}/logprob_gap"])
        # TRL's `sampling/` metrics are of fresh tokens, which a stale batch may lack.
        of_gap = (f"{prefix}/", "sampling/") if self._run.options.max_staleness else f"{prefix}/"
        for name, value in metrics.items():
            if has_gap or not name.startswith(of_gap):
                self._context.report(name, value)

    def _warn_of_gap(self, gap: float) -> None:
        step = self._context.global_step
        limit = largest_sampler_gap(in_fp32=self._compute_dtype == torch.float32 and not self._run.args.tf32)
        if gap <= limit or self._last_warned_step == step:
            return
        self._last_warned_step = step
        logger.warning(
            f"Step {step + 1}: {self._name}'s log-probs are {gap:.2g} from the trainer's on average, and rounding "
            f"explains up to {limit:g}. Likely causes: {'; '.join(self._causes_of_gap())}."
        )

    def _causes_of_gap(self) -> Iterator[str]:
        if has_dropout(self._policy.model):
            yield "dropout in the trainer (set --lora_dropout 0 or --disable_dropout)"
        if self._run.args.neftune_noise_alpha:
            yield "--neftune_noise_alpha, which only the trainer adds"
        if getattr(self._policy.model, "is_quantized", False):
            yield "quantized weights, which it does not multiply as the trainer does"

    @property
    def _compute_dtype(self) -> torch.dtype:
        return half_dtype(self._run.args) or self._policy.bare.dtype

    def before_log(self, waiting: dict[str, list[float]]) -> None:
        """See the metrics that are about to be averaged, and perhaps change them."""
        if oldest := [age for age in waiting.get("staleness/max", ()) if not math.isnan(age)]:
            waiting["staleness/max"] = [max(oldest)]

    def sample(self, groups: Sequence[TrajectoryGroup], on_end: OnEnd | None = None) -> None:
        """Give each of the groups' trajectories its tokens. `on_end` gets each group as soon as it has them all."""
        self.begin_episodes(groups)
        self._sample(groups, groups, self._draw, on_end)

    def begin_flights(self) -> None:
        """Prepare for a first `Flight`."""

    def finish_flight(self, due: Flight, ahead: Sequence[Flight], on_end: OnEnd | None) -> None:
        """`sample` a batch whose episodes have begun. Those `ahead` go on meanwhile, and may stay unfinished."""
        unstarted = [group for flight in (due, *ahead) if flight.started is None for group in flight.groups]
        self._sample(due.groups, unstarted, partial(self._draw_in_flight, due, ahead), on_end)

    def drop_flights(self) -> None:
        """Stop whatever still works on batches that will not be finished."""

    def _sample(
        self, groups: Sequence[TrajectoryGroup], unstarted: Sequence[TrajectoryGroup], draw: Draw, on_end: OnEnd | None
    ) -> None:
        meter, is_sharded = self._policy.meter, self._run.backend.shards_weights
        with meter.phase("sampling"):
            if not is_sharded:
                self._attach_features(unstarted, self._policy.model)
            if groups[0] in unstarted:
                self._before_sampling(trajectories_of(groups))
            with self.weights() as model:
                if is_sharded:  # they are whole only here
                    self._attach_features(unstarted, model)
                sampled = self._sample_by_prompt(model, groups, draw, on_end)
            if self._run.interaction is not None:
                sampled = self._finish_episodes(trajectories_of(groups))
            meter.ask(sampled, is_timed=not self._run.options.max_staleness)
            is_shared = self.sampler.keeps_turns if self._run.interaction else self.sampler.shares_prompts
            meter.count(sampled, is_shared, prefilled=self._policy.prefills)

    def _sample_by_prompt(
        self, model: Any, groups: Sequence[TrajectoryGroup], draw: Draw, on_end: OnEnd | None
    ) -> list[Group]:
        parts = _parts_of(groups)
        parts_left, done = Counter(group for group, _ in parts), set[int]()

        def on_part(number: int, sampled: Group) -> None:
            if number not in done:
                done.add(number)
                group, members = parts[number]
                self._give_tokens(members, sampled)
                parts_left[group] -= 1
                if on_end is not None and not parts_left[group]:
                    on_end(group)

        with self._sampler_now(on_end and on_part) as sampler:
            sampled = draw(sampler, model, parts)
        for number, group in enumerate(sampled):  # those that the sampler has not reported
            on_part(number, group)
        if self._run.interaction is not None:
            self._policy.attach_to_observations(trajectories_of(groups), model or self._policy.model)
        return sampled

    def _draw(self, sampler: Any, model: Any, parts: Sequence[Part]) -> list[Group]:
        options = {"seeds": self._seeds(parts), "prefills": self._policy.prefills}
        if self._run.interaction is None:
            return sampler.sample(model, *_prompts_and_count(parts), **options)
        sampler.play(model, episodes := _episodes_of(parts), features=self._policy.features, **options)
        return list(map(played_group, episodes))

    def _draw_in_flight(
        self, due: Flight, ahead: Sequence[Flight], sampler: Any, model: Any, parts: Sequence[Part]
    ) -> list[Group]:
        for flight in (due, *ahead):
            if flight.started is None:
                seeds = self._seeds(own := _parts_of(flight.groups), flight)
                if self._run.interaction is None:
                    flight.started = sampler.start(*_prompts_and_count(own), seeds)
                else:
                    flight.started = sampler.start_episodes(_episodes_of(own), seeds)
        options = {"prefills": self._policy.prefills, "features": self._policy.features}
        later = [flight.started for flight in ahead]
        return sampler.finish(model, due.started, later, weights_step=self._context.global_step, **options)

    def _finish_episodes(self, trajectories: Sequence[Trajectory]) -> list[Group]:
        """Complete their rewards or stop the run, and return the contexts that were sampled."""
        assert self._run.interaction is not None
        with self._context.interruptions.failing_together():
            self._run.interaction.finish(list(map(_episode_of, trajectories)))
        return [Group(own[0].prompt, [c for one in own for _, c in one.contexts]) for own in by_prompt(trajectories)]

    def _give_tokens(self, members: Sequence[Trajectory], group: Group) -> None:
        for index, trajectory in enumerate(members):
            if (episode := trajectory.episode) is not None:
                trajectory.turns, trajectory.observations = episode.turns, episode.transcript.observations
                trajectory.histories = episode.histories
            log_probs = group.log_probs and group.log_probs[index]
            self.set_tokens(trajectory, group.completions[index], log_probs if self.is_vllm else None)
            if log_probs and not self.is_vllm:
                trajectory.sampler_log_probs = torch.tensor(log_probs)
            if self.keeps_entropies and group.entropies:
                trajectory.sampled_entropies = torch.tensor(group.entropies[index])
            if group.drawn_at:
                trajectory.drawn_at = torch.tensor(group.drawn_at[index])

    def begin_episodes(self, groups: Sequence[TrajectoryGroup]) -> None:
        if (interaction := self._run.interaction) is None:
            return
        trajectories = trajectories_of(groups)
        with self._policy.meter.phase("sampling"), self._context.interruptions.failing_together():
            episodes = interaction.begin([trajectory.row for trajectory in trajectories], self.sampler.settings)
        for trajectory, episode in zip(trajectories, episodes, strict=True):
            trajectory.row, trajectory.episode = episode.row, episode

    def set_tokens(self, trajectory: Trajectory, token_ids: Sequence[int], log_probs: Any = None) -> None:
        """Give a trajectory its tokens and their mask. `log_probs` are vLLM's, which the loss corrects for."""
        ends = (*self.sampler.settings.eos_token_id, self._run.setup.encoder.tokenizer.pad_token_id)
        trajectory.replace_tokens(token_ids)
        trajectory.is_truncated = token_ids[-1] not in ends
        is_unfinished = trajectory.is_truncated
        if (episode := trajectory.episode) is not None:
            last, trajectory.is_truncated = episode.turns[-1], episode.is_cut_off
            is_unfinished = episode.is_cut_off or (last.is_cut_off and last.reward is None)  # an answer, and no move
        has_loss = not (is_unfinished and self._run.args.mask_truncated_completions)
        trajectory.mask = torch.full((len(token_ids),), has_loss)
        known = log_probs and torch.tensor([torch.nan if value is None else value for value in log_probs])
        trajectory.vllm_log_probs = known if log_probs else None
        # vLLM gives no entropies. A sampled token's negative log-likelihood is an estimate of one.
        trajectory.sampled_entropies = -known if log_probs and self.keeps_entropies else None

    def attach_features(self, groups: Sequence[TrajectoryGroup]) -> None:
        """Attach vision features to all that lacks them after sampling, or after a resume."""
        if self._policy.features is not None:
            with self.weights() if self._run.backend.shards_weights else nullcontext(self._policy.model) as model:
                self._attach_features(groups, model)
                self._policy.attach_to_observations(trajectories_of(groups), model)
                self._policy.attach_to_contrast_prompts(trajectories_of(groups), model)

    def _attach_features(self, groups: Sequence[TrajectoryGroup], model: Any) -> None:
        holders: list[Any] = trajectories_of(groups)
        if self._run.options.score_original_images:
            holders += groups
        for holder, row in zip(holders, self._policy.with_features([h.row for h in holders], model), strict=True):
            holder.row = row

    def _before_sampling(self, trajectories: Sequence[Trajectory]) -> None:
        pass

    def _seeds(self, parts: Sequence[Part], flight: Flight | None = None) -> Seeds:
        return None

    def _sampler_now(self, on_group: OnGroup | None) -> AbstractContextManager[Any]:
        """Give the sampler for one batch. It may report groups as they end."""
        return nullcontext(self.sampler)

    def before_saving(self) -> None:
        """Forget what a run that resumes from the checkpoint would not know."""


def _parts_of(groups: Sequence[TrajectoryGroup]) -> list[Part]:
    """A group is in several parts if some of its completions have other images."""
    return [(group, members) for group in groups for members in by_prompt(group.trajectories)]


def _prompts_and_count(parts: Sequence[Part]) -> tuple[list[Prompt], int]:
    """The count is the largest part's. Parts also differ if a plain TRL config has cut a group."""
    return [members[0].prompt for _, members in parts], max(len(members) for _, members in parts)


def _episodes_of(parts: Sequence[Part]) -> list[list[Episode]]:
    return [list(map(_episode_of, members)) for _, members in parts]


def _episode_of(trajectory: Trajectory) -> Episode:
    assert trajectory.episode is not None
    trajectory.episode.row = trajectory.row  # which has its features by now
    return trajectory.episode
