"""Where a batch of rollouts is written down: the metrics, and the run's folder."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from trl.trainer.utils import redact_secrets

from open_r1.data.turns import ENVIRONMENT
from open_r1.modeling.prompt import all_token_ids, generated_mask
from open_r1.rewards.lookup import CORRECT_THRESHOLD, deciding_reward
from open_r1.rl.advantages import total_rewards
from open_r1.rl.context import StepContext
from open_r1.rl.grading import Grading
from open_r1.rl.metrics import TurnCounts, length_metrics, reward_metrics, turn_metrics
from open_r1.rl.types import RolloutBatch, Trajectory, TrajectoryGroup, trajectories_of
from open_r1.runs.recorder import Rollout, RunRecorder
from open_r1.runs.setup import RunSetup
from open_r1.utils.intervals import wilson_interval

_OF_ENVIRONMENT = f"rewards/{ENVIRONMENT}/"


@dataclass
class RolloutLog:
    """Reports a batch's metrics, and records its completions. Every process must make the same calls."""

    context: StepContext
    run: RunSetup
    grading: Grading
    recorder: RunRecorder | None = None  # without one, nothing is written
    on_batch: Callable[[Mapping[str, list[Any]]], None] | None = None  # gets all processes' completions, by column

    def add_metrics(self, batch: RolloutBatch) -> None:
        logged_metrics = self.grading.logged_metrics
        shares = self.run.processes.gather((list(map(self._entry, batch.trajectories)), dict(logged_metrics)))
        logged_metrics.clear()
        entries = [entry for share, _ in shares for entry in share]
        columns = {name: [entry[name] for entry in entries] for name in entries[0]}
        rewards = torch.tensor(columns["rewards"])

        metrics = length_metrics(columns["length"], columns["is_truncated"])
        metrics |= reward_metrics(rewards, self.context.reward_settings().weights, self.grading.names)
        if self.run.interaction is not None:
            metrics |= turn_metrics(columns["turns"])
            if "environment/success_rate" not in metrics:  # it pays nothing
                metrics = {name: value for name, value in metrics.items() if not name.startswith(_OF_ENVIRONMENT)}
        for name in sorted({name for _, logged in shares for name in logged}):  # by reward functions
            metrics[name] = statistics.fmean(value for _, logged in shares for value in logged.get(name, ()))
        for name, value in metrics.items():
            self.context.report(name, value)
        if self.on_batch is not None:
            self.on_batch(columns)

    def _entry(self, trajectory: Trajectory) -> dict[str, Any]:
        shows_images, episode = self.run.args.log_completions and self.run.args.log_multimodal, trajectory.episode
        return {
            "prompt": redact_secrets(trajectory.row.example.prompt),
            "completion": redact_secrets(_without_pixels(trajectory) or trajectory.completion),
            "logged": redact_secrets(trajectory.logged),
            "prompt_length": trajectory.prompt_tokens,
            "length": len(trajectory.token_ids),
            "is_truncated": trajectory.is_truncated,
            "rewards": trajectory.rewards,
            "advantages": trajectory.advantage,
            "turns": episode and TurnCounts.of(episode),
            **({"images": trajectory.row.images} if shows_images else {}),
        }

    def add_records(self, groups: Sequence[TrajectoryGroup]) -> None:
        """Write the completions that feed the step in progress. One that dynamic sampling left out has no advantage."""
        tokenizer, names = self.run.setup.encoder.tokenizer, self.grading.names
        rollouts = [
            Rollout(
                group.row.example,
                one.prompt_tokens,
                one.turns[-1].text if one.turns else one.row.reply_text(tokenizer, one.token_ids),
                all_token_ids(one.transcript),
                _by_name(names, one.rewards),
                None if math.isnan(one.advantage) else one.advantage,
                one.row.is_altered,
                one.turns,
                generated_mask(one.transcript) if one.turns else (),
                one.is_truncated,
                None if one.drawn_at is None else self.context.global_step - int(one.drawn_at.min()),
            )
            for group in groups
            for one in group.trajectories
        ]
        if self.recorder is not None:
            self.recorder.add_rollouts(self.context.loop().trainer_state, rollouts)

    def add_skipped_rows(self) -> None:
        skipped = self.run.rows.newly_skipped()
        if self.recorder is not None:
            self.recorder.add_skipped(self.context.loop().trainer_state, skipped)

    def add_dynamic_sampling(
        self, first: Sequence[TrajectoryGroup], has_signal: Sequence[bool], left_out: Sequence[TrajectoryGroup]
    ) -> None:
        """Report the first draw's metrics, which describe the policy. TRL's describe only the groups that were kept."""
        self.add_task_accuracies(first)
        mine = [trajectory.rewards for trajectory in trajectories_of(first)], has_signal, len(left_out)
        rewards, signals, counts = zip(*self.run.processes.gather(mine), strict=True)
        totals = total_rewards(torch.tensor(rewards), self.context.reward_settings().weights)
        self.context.report("dynamic_sampling/reward", totals.nanmean().item())
        self.context.report("dynamic_sampling/no_signal_ratio", 1 - statistics.fmean(map(statistics.fmean, signals)))
        self.context.report("dynamic_sampling/groups_left_out", sum(counts))
        self.add_records(left_out)

    def add_task_accuracies(self, groups: Sequence[TrajectoryGroup]) -> None:
        if not (self.run.rows.checked[0].tasks and self.context.is_training):
            return
        tasks, verdicts = self.grading.tasks, []
        for trajectory in trajectories_of(groups):
            example = trajectory.row.example
            if not (rewards := tasks.of(example.settings)):
                continue
            value = trajectory.rewards[tasks.term_indexes(example.settings)[rewards.index(deciding_reward(rewards))]]
            if example.task is not None and not math.isnan(value):
                verdicts.append((example.task, float(value >= CORRECT_THRESHOLD)))
        for task, is_correct in (verdict for share in self.run.processes.gather(verdicts) for verdict in share):
            self.context.report(f"tasks/{task}/accuracy", is_correct)

    def task_summary(self, waiting: Mapping[str, list[float]]) -> dict[str, float]:
        """Return each task's interval and the mean over tasks, from the metrics that wait to be logged."""
        summary = dict[str, float]()
        by_task = {name: verdicts for name, verdicts in waiting.items() if name.startswith("tasks/")}
        for name, verdicts in by_task.items():
            groups = len(verdicts) / self.context.group_size  # its completions are no independent trials
            interval = wilson_interval(statistics.fmean(verdicts) * groups, groups)
            summary.update(zip((f"{name}_low", f"{name}_high"), interval, strict=True))
        if by_task:
            summary["task_mean_accuracy"] = statistics.fmean(map(statistics.fmean, by_task.values()))
        return summary


def _without_pixels(trajectory: Trajectory) -> list[dict[str, str]]:
    """Return the turns as text, for a table, whose cells must all be alike."""
    return [{"role": turn.role, "content": "<image>" * len(turn.images) + turn.text} for turn in trajectory.turns]


def _by_name(names: Sequence[str], rewards: Sequence[float]) -> dict[str, float]:
    """Return the rewards by name. Of the terms that share a name, at most one applies."""
    applied = {name: value for name, value in zip(names, rewards, strict=True) if not math.isnan(value)}
    return {name: math.nan for name in names if name != ENVIRONMENT} | applied
