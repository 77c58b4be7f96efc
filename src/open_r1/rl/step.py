"""The RL step. GRPO and PPO, with or without vLLM, are this one loop with different parts.

A training loop calls `next_micro_batch` and `learn` for each micro-batch, and steps the optimizer after the last.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from open_r1.data.turns import environment_reward
from open_r1.dataset.loading import ExampleId
from open_r1.rl import advantages, turn_advantages
from open_r1.rl.balancing import Balancer
from open_r1.rl.buffer import RolloutBuffer
from open_r1.rl.context import StepContext
from open_r1.rl.functions import TokenShaping, UserFunctions
from open_r1.rl.log import RolloutLog
from open_r1.rl.objective import Objective
from open_r1.rl.policy import Policy
from open_r1.rl.rollouts import RolloutSource
from open_r1.rl.types import LossInputs, RolloutBatch, TrajectoryGroup
from open_r1.runs.options import RolloutOptions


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


@dataclass
class GroupAdvantages:
    """GRPO's estimator: compare each prompt's completions, by `advantages.py` and `turn_advantages.py`."""

    context: StepContext
    functions: UserFunctions
    options: RolloutOptions

    def assign_advantages(self, batch: RolloutBatch) -> None:
        settings, size, processes = self.context.reward_settings(), self.context.group_size, self.context.processes
        shares = processes.gather([(one.rewards, len(one.token_ids), one.turn_rewards) for one in batch.trajectories])
        by_term, lengths, by_turn = zip(*(entry for share in shares for entry in share), strict=True)
        rewards_per_func = torch.tensor(by_term).unflatten(0, (-1, size))
        turn_rewards = pad_sequence(list(map(torch.tensor, by_turn)), True, torch.nan).unflatten(0, (-1, size))
        rewards = advantages.total_rewards(rewards_per_func, settings.weights)  # (groups, G)
        compared = rewards.flatten() if settings.scale_rewards == "batch" else rewards

        if settings.multi_objective_aggregation == "normalize_then_sum":
            result = advantages.gdpo(rewards_per_func, settings.weights)
            compared = advantages.normalize_then_sum(rewards_per_func, settings.weights).flatten()
        elif (function := self.functions.advantage_func) is None:
            result = advantages.grpo(rewards, settings.scale_rewards)
        else:
            # An environment that pays nothing has no term.
            is_paid = not turn_rewards.isnan().all()
            terms = [term for term, one in enumerate(settings.functions) if is_paid or one is not environment_reward]
            keywords = {
                "rewards_per_func": rewards_per_func[..., terms],
                "reward_weights": settings.weights[terms],
                "reward_names": [settings.names[term] for term in terms],
                "lengths": torch.tensor(lengths).view_as(rewards),
                "turn_rewards": turn_rewards.clone(),
                "scale_rewards": settings.scale_rewards,
            }
            with self.context.interruptions.failing_together():
                result = function.finite(function(rewards.clone(), **keywords), counts=~rewards.isnan())
        counts = list(map(len, shares))
        if self.options.turn_advantage == "episode":
            batch.advantages = result.flatten().split(counts)[processes.rank]
        else:
            of_turns = self._of_turns(batch, result, rewards_per_func, turn_rewards).flatten(0, 1)
            mine = of_turns.split(counts)[processes.rank]
            batch.advantages = mine.gather(1, batch.of_turns()["token_turns"])
        self.context.report("frac_reward_zero_std", (advantages.nanstd(compared) <= 1e-8).float().mean().item())

    def _of_turns(self, batch: RolloutBatch, of_episodes: Tensor, rewards_per_func: Tensor, paid: Tensor) -> Tensor:
        """Return each turn's advantage, as (groups, G, turns). `paid` has the environment's rewards in that shape."""
        options, settings = self.options, self.context.reward_settings()
        shares = self.context.processes.gather([one.states for one in batch.trajectories])
        states = turn_advantages.numbered([own for share in shares for own in share]).view_as(paid)
        is_their_sum = torch.tensor([function is environment_reward for function in settings.functions])
        rewards = turn_advantages.by_turn(paid, states >= 0, rewards_per_func, settings.weights, is_their_sum)
        if options.turn_advantage == "discounted":
            return turn_advantages.discounted(rewards, options.turn_gamma, settings.scale_rewards)
        given = options.turn_gamma, options.gigpo_weight, settings.scale_rewards
        return turn_advantages.gigpo(of_episodes, rewards, states, *given)
