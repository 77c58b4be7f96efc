"""The RL step. GRPO and PPO, with or without vLLM, are this one loop with different parts.

transformers calls `next_micro_batch` and `learn` for each micro-batch, and steps the optimizer after the last.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor, nn

from open_r1.rl.estimators import Estimator, TokenShaping
from open_r1.rl.objective import Objective
from open_r1.rl.types import LossInputs, RolloutBatch, TrajectoryGroup

if TYPE_CHECKING:
    from open_r1.rl.rollouts import RolloutSource
    from open_r1.trainer.buffer import RolloutBuffer
    from open_r1.trainer.policy import Policy
    from open_r1.trainer.rollout_log import RolloutLog
    from open_r1.trainer.rows import Handle


@dataclass
class Step:
    rollouts: "RolloutSource"
    estimator: Estimator
    shaping: TokenShaping
    buffer: "RolloutBuffer"
    policy: "Policy"
    objective: Objective
    log: "RolloutLog"

    def next_micro_batch(self, rows: Sequence["Handle"]) -> RolloutBatch:
        """The data loader repeats one batch of rows for as long as its rollouts last."""
        if not self.policy.is_training:
            return self.roll_out(self.rollouts.next_groups(rows))
        if self.buffer.is_used_up:
            self.buffer.fill(self.roll_out(self.rollouts.next_groups(rows)))
        return self.buffer.micro_batch()

    def roll_out(self, groups: list[TrajectoryGroup]) -> RolloutBatch:
        """Sample and grade the groups, and give them all that the loss needs."""
        batch = self.rollouts.sample_and_grade(groups)
        self.estimator.assign_advantages(batch)
        if self.objective.settings().beta != 0:
            batch.assign("ref_log_probs", self.policy.reference_log_probs(batch))
        if self._needs_old_log_probs(batch):
            batch.assign("old_log_probs", self.policy.log_probs(batch, self.completions_to_score(batch)))
        self.shaping.apply(batch)
        self.log.add_metrics(batch)
        return batch

    def learn(self, model: nn.Module, micro_batch: RolloutBatch) -> Tensor:
        """Add the micro-batch's gradient, and return its loss."""
        wanted = self.completions_to_score(micro_batch)
        inputs = LossInputs.of(micro_batch, wanted, self.policy.device)
        for pack in self.policy.packs(model, micro_batch, wanted, self.objective.is_separable):
            loss = self.objective(inputs, pack.scores)
            pack.backward(loss.total)
        self.objective.report(inputs, loss)
        return loss.total.detach()

    def completions_to_score(self, batch: RolloutBatch) -> list[bool]:
        """All, or only those with an advantage where nothing else can give a gradient."""
        skips = self.objective.needs_advantage and not self.shaping.changes_advantages
        return [not skips or one.sampled_entropies is None or one.has_advantage for one in batch.trajectories]

    def _needs_old_log_probs(self, batch: RolloutBatch) -> bool:
        """Until the weights move, the loss takes its own log-probs for the old ones."""
        is_read = (self.policy.is_training and self.buffer.outlasts_a_step) or self.shaping.reads_old_log_probs
        return is_read and batch.trajectories[0].old_log_probs is None  # PPO's estimator has computed them
