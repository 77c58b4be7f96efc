"""GRPO's estimator: gather a batch's rewards, and apply `advantages.py` and `turn_advantages.py` to them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from open_r1.data.turns import environment_reward
from open_r1.rl import advantages, turn_advantages
from open_r1.rl.context import StepContext
from open_r1.rl.functions import UserFunctions
from open_r1.rl.types import RolloutBatch
from open_r1.runs.options import RolloutOptions


@dataclass
class GroupAdvantages:
    """Compares the completions of each prompt, over all processes."""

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
            keywords = {
                "rewards_per_func": rewards_per_func,
                "reward_weights": settings.weights.clone(),
                "reward_names": list(settings.names),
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
        """Return (groups, G, turns). The environment's rewards stay at their turns, and all others go to the last."""
        options, settings, numbers = self.options, self.context.reward_settings(), dict[str, int]()
        shares = self.context.processes.gather([one.states for one in batch.trajectories])
        seen = [torch.tensor([numbers.setdefault(state, len(numbers)) for state in own]) for s in shares for own in s]
        states = pad_sequence(seen, True, -1).view_as(paid)

        is_the_environments = torch.tensor([function is environment_reward for function in settings.functions])
        weight = ((is_the_environments & ~rewards_per_func.isnan()) * settings.weights).sum(dim=2, keepdim=True)
        others = advantages.total_rewards(rewards_per_func, settings.weights * ~is_the_environments).unsqueeze(2)
        is_last = torch.arange(1, states.size(2) + 1) == (states >= 0).sum(dim=2, keepdim=True)
        rewards = (weight * paid.nan_to_num(0) + is_last * others).masked_fill(states < 0, torch.nan)
        if options.turn_advantage == "discounted":
            return turn_advantages.discounted(rewards, options.turn_gamma, settings.scale_rewards)
        given = options.turn_gamma, options.gigpo_weight, settings.scale_rewards
        return turn_advantages.gigpo(of_episodes, rewards, states, *given)
