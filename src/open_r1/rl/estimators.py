"""The parts that give a graded batch its advantages: within groups for GRPO, from a critic for PPO, then by token."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from open_r1.processes import Processes
from open_r1.rl import advantages, gae
from open_r1.rl.functions import UserFunction, UserFunctions
from open_r1.rl.types import RolloutBatch

if TYPE_CHECKING:
    from open_r1.trainer.critic import Critic
    from open_r1.trainer.grading import Grading
    from open_r1.trainer.policy import Policy

Report = Callable[[str, float], None]


class Estimator(Protocol):
    def assign_advantages(self, batch: RolloutBatch) -> None: ...


@dataclass
class GroupAdvantages:
    """Compare the completions of each prompt."""

    trainer: Any  # for TRL's settings
    grading: "Grading"
    functions: UserFunctions
    processes: Processes
    report: Report

    def assign_advantages(self, batch: RolloutBatch) -> None:
        trainer, size = self.trainer, self.grading.group_size
        shares = self.processes.gather([(one.rewards, len(one.token_ids)) for one in batch.trajectories])
        rewards_per_func = torch.tensor([rewards for share in shares for rewards, _ in share]).unflatten(0, (-1, size))
        rewards = advantages.total_rewards(rewards_per_func, trainer.reward_weights)  # (groups, G)
        compared = rewards.flatten() if trainer.scale_rewards == "batch" else rewards

        if trainer.multi_objective_aggregation == "normalize_then_sum":
            result = advantages.gdpo(rewards_per_func, trainer.reward_weights)
            compared = advantages.normalize_then_sum(rewards_per_func, trainer.reward_weights).flatten()
        elif (function := self.functions.advantage_func) is None:
            result = advantages.grpo(rewards, trainer.scale_rewards)
        else:
            context = {
                "rewards_per_func": rewards_per_func,
                "reward_weights": trainer.reward_weights.clone(),
                "reward_names": list(trainer.reward_func_names),
                "lengths": torch.tensor([length for share in shares for _, length in share]).view_as(rewards),
                "scale_rewards": trainer.scale_rewards,
            }
            with self.functions.failing_together():
                result = function.finite(function(rewards.clone(), **context), counts=~rewards.isnan())
        batch.advantages = result.flatten().split(list(map(len, shares)))[self.processes.rank]
        self.report("frac_reward_zero_std", (advantages.nanstd(compared) <= 1e-8).float().mean().item())


class NoAdvantages:
    """For a loss that reads none."""

    def assign_advantages(self, batch: RolloutBatch) -> None:
        batch.advantages = torch.zeros(len(batch.trajectories))


@dataclass
class CriticAdvantages:
    """PPO's: GAE over the critic's values, with the KL penalty in each token's reward."""

    trainer: Any
    policy: "Policy"
    critic: "Critic"
    processes: Processes
    report: Report

    def assign_advantages(self, batch: RolloutBatch) -> None:
        args, beta = self.trainer.args, self.trainer.beta
        rewards_per_func = torch.tensor([trajectory.rewards for trajectory in batch.trajectories])
        rewards = advantages.total_rewards(rewards_per_func, self.trainer.reward_weights)
        batch.assign("mask", mask := batch.mask & ~rewards.isnan().unsqueeze(1))  # unscored is not 0

        old_log_probs, values = self.policy.log_probs(batch), self.critic.values(batch)
        log_ratios = old_log_probs - (self.policy.reference_log_probs(batch) if beta != 0 else old_log_probs)
        token_rewards = gae.token_rewards(rewards.nan_to_num(), log_ratios, mask, beta)
        estimates = gae.generalised_advantages(token_rewards, values, mask, args.gamma, args.lam)
        returns = estimates + values
        batch.advantages = gae.whitened(estimates, mask, self.processes) if args.whiten_advantages else estimates
        for name, tensor in {"old_log_probs": old_log_probs, "old_values": values, "returns": returns}.items():
            batch.assign(name, tensor)
        by_update = torch.stack(self.processes.gather(mask.view(args.num_mini_batches, -1).sum(dim=1))).sum(dim=0)
        batch.loss_tokens = (by_update.clamp(min=1) * args.num_mini_batches).tolist()

        moments = gae.moments_of_each([log_ratios, values, returns, estimates], mask, self.processes)
        (kl, _), (value, _), (_, variance), (_, unexplained) = moments
        self.report("critic/value", value)
        self.report("critic/explained_variance", 1 - unexplained / variance if variance else math.nan)
        if beta != 0:
            self.report("kl", kl)


@dataclass
class TokenShaping:
    """`--token_advantage_func`, and then `--token_weight_func`."""

    trainer: Any
    functions: UserFunctions
    tokenizer: Any

    @property
    def changes_advantages(self) -> bool:
        return self.functions.token_advantage_func is not None

    @property
    def reads_old_log_probs(self) -> bool:
        functions = self.functions.token_advantage_func, self.functions.token_weight_func
        return any(function is not None and function.names("old_log_probs") for function in functions)

    def apply(self, batch: RolloutBatch) -> None:
        if (function := self.functions.token_advantage_func) is not None:
            batch.advantages = self._call(function, batch)
        if (function := self.functions.token_weight_func) is not None:
            batch.assign("token_weights", self._call(function, batch))

    def _call(self, function: UserFunction, batch: RolloutBatch) -> Tensor:
        rewards_per_func = torch.tensor([trajectory.rewards for trajectory in batch.trajectories])
        context = {
            "mask": batch.mask,
            "completion_ids": batch.completion_ids(self.tokenizer.pad_token_id),
            "rewards": advantages.total_rewards(rewards_per_func, self.trainer.reward_weights),
            "old_log_probs": batch.padded("old_log_probs"),
            "ref_log_probs": batch.padded("ref_log_probs"),
            "trajectories": batch.trajectories,
            "tokenizer": self.tokenizer,
        }
        with self.functions.failing_together():
            return function.finite(function(batch.advantages.expand(-1, batch.width).clone(), **context), batch.mask)
