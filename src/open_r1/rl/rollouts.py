"""The source of graded groups: which rows come next, what their completions see, and which groups are kept."""

import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from open_r1.dataset.loading import ExampleId
from open_r1.rl.advantages import has_signal
from open_r1.rl.context import StepContext
from open_r1.rl.functions import UserFunctions, with_contrast_images, with_other_images
from open_r1.rl.grading import Grading
from open_r1.rl.log import RolloutLog
from open_r1.rl.policy import Policy
from open_r1.rl.row_choice import RowChoice
from open_r1.rl.samplers import OnEnd, RolloutSampler
from open_r1.rl.types import RolloutBatch, TrajectoryGroup, rewards_of, trajectories_of
from open_r1.runs.setup import RunSetup
from open_r1.tools.interaction import closing


@dataclass
class RolloutSource:
    """Loads, samples and grades groups."""

    context: StepContext
    run: RunSetup
    policy: Policy
    sampler: RolloutSampler
    grading: Grading
    functions: UserFunctions
    # A caller may keep what the last call of the rewards returned, and take it for the batch's.
    regrades_kept_groups: bool = False
    grades_early: bool = True  # unless a caller may edit completions between sampling and their rewards

    def __post_init__(self) -> None:
        self.log = RolloutLog(self.context, self.run, self.grading)
        self.row_choice = RowChoice(self.context, self.run, self.functions)
        self.sample: Callable[[Sequence[TrajectoryGroup]], None] = self.sampler.sample  # a caller may wrap it

    def next_groups(self, example_ids: Sequence[ExampleId]) -> list[TrajectoryGroup]:
        """Return the groups to sample next, for the rows that the data loader offers."""
        if not self.policy.is_training:
            return self.load(example_ids)
        groups = self._training_groups(self.row_choice.choose(example_ids, self.context.micro_batches_done))
        if self.functions.next_rows_func is None:  # a curriculum keeps some of the rows that come next
            self.run.rows.load_after(example_ids)
        return groups

    def sample_and_grade(self, groups: list[TrajectoryGroup]) -> RolloutBatch:
        with closing(self.run.interaction):
            if self.policy.is_training and self.run.options.dynamic_sampling:
                with self.sampler.holding_weights():
                    groups = self._with_signal(self._graded(groups))
                if self.regrades_kept_groups:
                    self.grading.grade(groups)
            else:
                self.log.add_task_accuracies(self._graded(groups))
        if self.functions.contrast_images_func is not None:
            with self.policy.meter.phase("loading"), self.context.interruptions.failing_together():
                for group in groups:
                    with_contrast_images(group, self.functions.contrast_images_func, self.run.rows.altered)
            self.sampler.attach_features(groups)
        if self.policy.is_training:
            self.log.add_skipped_rows()
        trajectories = trajectories_of(groups)
        loss_tokens = sum(self.run.processes.gather(sum(int(one.mask.sum()) for one in trajectories)))
        return RolloutBatch(groups, [loss_tokens], width=max(len(one.token_ids) for one in trajectories))

    def close(self) -> None:
        """Give up whatever was started for later steps."""

    def load(self, example_ids: Sequence[ExampleId]) -> list[TrajectoryGroup]:
        """Decode each row once. Every G example ids, counted over all processes, are one group."""
        with self.policy.meter.phase("loading"):
            rows = self.run.rows.load(example_ids)
        first, size = self.run.processes.rank * len(example_ids), self.context.group_size
        numbers = (index // size for index in itertools.count(first))
        members = zip(numbers, map(dict, example_ids), rows, strict=False)
        return [
            TrajectoryGroup.unsampled(example_id, row, len(list(repeats)))
            for (_, example_id, row), repeats in itertools.groupby(members)
        ]

    def _training_groups(self, example_ids: Sequence[ExampleId]) -> list[TrajectoryGroup]:
        groups = self.load(example_ids)
        if self.functions.images_func is not None:
            with self.policy.meter.phase("loading"), self.context.interruptions.failing_together():
                for group in groups:
                    with_other_images(group, self.functions.images_func, self.run.rows.altered)
        return groups

    def _graded(self, groups: list[TrajectoryGroup]) -> list[TrajectoryGroup]:
        if self.grades_early and len(groups) > 1:
            with self.grading.as_groups_end() as on_end:
                self._sample(groups, on_end)
        else:
            self._sample(groups, None)
        self.grading.grade(groups)
        if self.policy.is_training:
            self.row_choice.remember(groups)
        if not self.run.options.score_original_images:
            return groups
        for group in groups:
            for trajectory in group.trajectories:
                if trajectory.prompt is not group.row.prompt and trajectory.sampler_log_probs is not None:
                    trajectory.sampler_log_probs.fill_(torch.nan)  # they are under other images
                trajectory.row = replace(trajectory.row, prompt=group.row.prompt)
        return groups

    def _sample(self, groups: Sequence[TrajectoryGroup], on_end: OnEnd | None) -> None:
        if on_end is None:
            self.sample(groups)
        else:
            self.sampler.sample(groups, on_end)

    def _with_signal(self, first: list[TrajectoryGroup]) -> list[TrajectoryGroup]:
        """DAPO's dynamic sampling: replace each group whose rewards are all equal with another row's.

        Further rows are drawn at random, so an epoch keeps its order and resuming needs no state.
        """
        processes, rows, row_count = self.run.processes, self.run.rows, len(self.run.rows.checked[0].usable)
        kept, left_out = list(first), []
        tried = set(itertools.chain(*processes.gather(rows.indexes([group.example_id for group in first]))))
        for round_ in range(self.run.options.dynamic_sampling_rounds):
            vacant = [index for index, group in enumerate(kept) if not self._has_signal(group)]
            # Rewards are gathered, so every process samples as many rows as the one that lacks the most.
            count = min(max(processes.gather(len(vacant))), (row_count - len(tried)) // processes.count)
            if count <= 0:
                break
            draws = random.Random(f"{self.run.data_seed}/{self.context.micro_batches_done}/{round_}")
            drawn = draws.sample(range(row_count), count * processes.count + len(tried))
            fresh = [index for index in drawn if index not in tried][: count * processes.count]
            tried.update(fresh)
            example_ids = rows.training_ids(processes.share(fresh), self.context.group_size)
            for group in self._graded(self._training_groups(example_ids)):
                if self._has_signal(group) and vacant:
                    index = vacant.pop(0)
                    group, kept[index] = kept[index], group
                left_out.append(group)
        self.log.add_dynamic_sampling(first, list(map(self._has_signal, first)), left_out)
        return kept

    def _has_signal(self, group: TrajectoryGroup) -> bool:
        rewards = rewards_of(group.trajectories)
        settings = self.context.reward_settings()
        is_summed_first = settings.multi_objective_aggregation == "sum_then_normalize"
        return bool(has_signal(rewards, settings.weights, len(rewards), is_summed_first)[0])
