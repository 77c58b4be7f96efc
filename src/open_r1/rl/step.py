"""The RL step. GRPO and PPO, with or without vLLM, are this one loop with different parts.

A training loop calls `next_micro_batch` and `learn` for each micro-batch, and steps the optimizer after the last.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor, nn

from open_r1.dataset.loading import ExampleId
from open_r1.rl.balancing import Balancer
from open_r1.rl.buffer import RolloutBuffer
from open_r1.rl.estimator import GroupAdvantages
from open_r1.rl.functions import TokenShaping
from open_r1.rl.log import RolloutLog
from open_r1.rl.objective import Objective
from open_r1.rl.policy import Policy
from open_r1.rl.rollouts import RolloutSource
from open_r1.rl.types import LossInputs, RolloutBatch, TrajectoryGroup


class Estimator(Protocol):
    """Gives a graded batch its advantages."""

    def assign_advantages(self, batch: RolloutBatch) -> None: ...


@dataclass
class Step:
    rollouts: RolloutSource
    estimator: Estimator
    shaping: TokenShaping
    buffer: RolloutBuffer
    policy: Policy
    objective: Objective
    log: RolloutLog
    balancer: Balancer | None  # where groups may move between processes

    @classmethod
    def grpo(cls, rollouts: RolloutSource, objective: Objective) -> "Step":
        """Build GRPO's step around a source of rollouts."""
        context, functions, log = rollouts.context, rollouts.functions, rollouts.log
        tokenizer = rollouts.run.setup.encoder.tokenizer
        estimator = GroupAdvantages(context, functions, rollouts.run.options)
        shaping = TokenShaping(context, functions, tokenizer)
        buffer, balancer = RolloutBuffer(context, rollouts), Balancer(context.processes, context.report)
        return cls(rollouts, estimator, shaping, buffer, rollouts.policy, objective, log, balancer)

    def next_micro_batch(self, rows: Sequence[ExampleId]) -> RolloutBatch:
        """Return the micro-batch whose turn it is. The loader repeats its rows for as long as their rollouts last."""
        if not self.policy.is_training:
            return self.roll_out(self.rollouts.next_groups(rows))
        if self.buffer.is_used_up:
            self.buffer.fill(self.roll_out(self.rollouts.next_groups(rows)))
        return self.buffer.micro_batch()

    def roll_out(self, groups: list[TrajectoryGroup]) -> RolloutBatch:
        """Sample and grade the groups, and give them all that the loss needs."""
        batch = self.rollouts.sample_and_grade(groups)
        self.estimator.assign_advantages(batch)
        if self.balancer is not None and self._may_move_groups():
            parts = self.rollouts.context.sizes.steps_per_generation
            batch = self.balancer.balance(batch, self.completions_to_score(batch), parts, list(self.policy.prefills))
        if self.objective.settings().beta != 0:
            batch.assign("ref_log_probs", self.policy.reference_log_probs(batch))
        if self._needs_old_log_probs(batch):
            batch.assign("old_log_probs", self.policy.log_probs(batch, self.completions_to_score(batch)))
        reads_contrast = self.shaping.reads_contrast_log_probs
        self.shaping.apply(batch, self.policy.log_probs(batch.under_contrast_images()) if reads_contrast else None)
        self.log.add_metrics(batch.as_sampled or batch)
        return batch

    def learn(self, model: nn.Module, micro_batch: RolloutBatch) -> Tensor:
        """Add the micro-batch's gradient, and return its loss."""
        wanted = self.completions_to_score(micro_batch)
        inputs = LossInputs.of(micro_batch, wanted, self.policy.device)
        reads_contrast = self.objective.functions.loss_reads_contrast
        for pack in self.policy.packs(model, micro_batch, wanted, self.objective.is_separable, reads_contrast):
            loss = self.objective(inputs, pack.scores, pack.contrast_log_probs)
            pack.backward(loss.total)
        self.rollouts.sampler.report(self.objective.metrics(inputs, loss))
        return loss.total.detach()

    def completions_to_score(self, batch: RolloutBatch) -> list[bool]:
        """Return which completions need a forward pass.

        Those with no advantage are skipped if there is no KL, entropy or router term.
        """
        skips = self.objective.needs_advantage and not self.shaping.changes_advantages
        return [not skips or one.sampled_entropies is None or one.has_advantage for one in batch.trajectories]

    def _may_move_groups(self) -> bool:
        """Whether several processes train on whole groups, and the gradient does not depend on where those are."""
        run, sizes = self.rollouts.run, self.rollouts.context.sizes
        if run.processes.count == 1 or run.sp_group is not None or not self.policy.is_training:
            return False
        has_whole_groups = sizes.per_device_train_batch_size % sizes.num_generations == 0
        return (
            has_whole_groups and self.objective.is_a_sum and not (self.buffer.outlasts_a_step or self.shaping.is_active)
        )

    def _needs_old_log_probs(self, batch: RolloutBatch) -> bool:
        """Whether to score the sampling policy now. Until the weights move, the loss takes its own log-probs."""
        is_read = (self.policy.is_training and self.buffer.outlasts_a_step) or self.shaping.reads_old_log_probs
        return is_read and batch.trajectories[0].old_log_probs is None  # PPO's estimator has computed them
