"""On-policy distillation (Agarwal et al., 2023): the student samples, and learns the teacher's view of every token.

In the equations, π is the student's distribution over the next token and q the teacher's.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from open_r1.rl.losses import LossSettings, importance_ratio
from open_r1.rl.objective import Objective
from open_r1.rl.step import Step
from open_r1.rl.types import LossInputs, RolloutBatch, Terms, TrajectoryGroup
from open_r1.sharing.scoring import Scores

if TYPE_CHECKING:
    from open_r1.rl.teacher import Teacher


def kl_divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    """KL(p ‖ q) for each token, from log-probs of the shape (tokens, vocabulary)."""
    return (log_p.exp() * (log_p - log_q)).sum(dim=-1)


def generalized_jsd(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """The forward KL(q ‖ π) at β = 0, the reverse KL(π ‖ q) at β = 1, and between them

    β KL(q ‖ m) + (1 - β) KL(π ‖ m), where m = β q + (1 - β) π
    """
    if beta in (0, 1):
        return kl_divergence(student, teacher) if beta else kl_divergence(teacher, student)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log(1 - beta))
    return beta * kl_divergence(teacher, mixture) + (1 - beta) * kl_divergence(student, mixture)


def sampled_reverse_kl(student: Tensor, tokens: Tensor, teacher_log_probs: Tensor) -> Tensor:
    """An estimate of KL(π ‖ q) from the sampled token y alone. Its gradient comes from the importance ratio ρ.

    loss = ρ sg(log π(y) - log q(y))
    """
    return student.detach().gather(-1, tokens.unsqueeze(-1)).squeeze(-1) - teacher_log_probs


@dataclass
class DistillationObjective(Objective):
    """Each token's loss is its divergence, plus `grpo_weight` times GRPO's."""

    is_sampled: bool = False  # the divergence is estimated from the sampled token
    grpo_weight: float = 0.0

    def token_losses(self, inputs: LossInputs, scores: Scores, terms: Terms, settings: LossSettings) -> Tensor:
        terms.divergences = scores.divergences
        losses = terms.correction * scores.divergences
        if self.is_sampled:
            losses = losses * importance_ratio(terms.log_probs, terms.old_log_probs, inputs.mask)
        if not self.grpo_weight:
            terms.policy_loss = "none"
            return losses
        return losses + self.grpo_weight * super().token_losses(inputs, scores, terms, settings)

    @property
    def needs_advantage(self) -> bool:
        return False


class NoAdvantages:
    """The estimator for a loss that reads no advantage."""

    def assign_advantages(self, batch: RolloutBatch) -> None:
        batch.advantages = torch.zeros(len(batch.trajectories))


@dataclass
class DistillationStep(Step):
    teacher: "Teacher"

    def roll_out(self, groups: list[TrajectoryGroup]) -> RolloutBatch:
        batch = super().roll_out(groups)
        self.teacher.score(batch)
        return batch

    def learn(self, model: nn.Module, micro_batch: RolloutBatch) -> Tensor:
        with self.policy.compared_with(self.teacher.targets(micro_batch)):
            return super().learn(model, micro_batch)
