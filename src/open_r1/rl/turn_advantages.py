"""From the rewards of an episode's turns to an advantage for each turn.

`rewards` is (groups, G, turns), with NaN past an episode's end. An episode's turns add up to its total reward.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from open_r1.rl.advantages import grpo, total_rewards

TURN_ADVANTAGES = ("episode", "discounted", "gigpo")


def discounted_returns(rewards: Tensor, gamma: float) -> Tensor:
    """R_t = r_t + γ r_{t+1} + γ² r_{t+2} + …"""
    returns = rewards.clone()
    for turn in reversed(range(rewards.size(-1) - 1)):
        returns[..., turn] += gamma * returns[..., turn + 1].nan_to_num(0)
    return returns


def discounted(rewards: Tensor, gamma: float, scale_rewards: str = "group") -> Tensor:
    """Each turn's return, compared with those of all the turns in its group.

    A_{i,t} = (R_{i,t} - mean(R)) / (std(R) + ε)
    """
    returns = discounted_returns(rewards, gamma)
    return grpo(returns.flatten(1), scale_rewards).view_as(returns)


def gigpo(
    of_episodes: Tensor, rewards: Tensor, states: Tensor, gamma: float, weight: float, scale_rewards: str = "group"
) -> Tensor:
    """GiGPO (Feng et al., 2025): the episode's advantage, and the turn's among those of its group that saw the same.

    A_{i,t} = A_i + ω (R_{i,t} - mean(R | s)) / (std(R | s) + ε), where s = states[i, t]
    """
    returns, of_turns = discounted_returns(rewards, gamma), []
    for own, seen in zip(returns.flatten(1), states.flatten(1), strict=True):
        peers = torch.where(seen.unsqueeze(1) == seen, own, torch.nan)  # (turns in the group, the same)
        of_turns.append(grpo(peers, "none" if scale_rewards == "none" else "group").diagonal())
    return of_episodes.unsqueeze(2) + weight * torch.stack(of_turns).view_as(returns)


def by_turn(paid: Tensor, is_played: Tensor, rewards_per_func: Tensor, weights: Tensor, is_their_sum: Tensor) -> Tensor:
    """Spread each episode's weighted rewards over its turns: what was `paid` where it was, and the rest on the last.

    `is_their_sum` marks the functions that only add up what was paid.
    """
    weight = ((is_their_sum & ~rewards_per_func.isnan()) * weights).sum(dim=2, keepdim=True)
    others = total_rewards(rewards_per_func, weights * ~is_their_sum).unsqueeze(2)
    is_last = torch.arange(1, paid.size(2) + 1) == is_played.sum(dim=2, keepdim=True)
    return (weight * paid.nan_to_num(0) + is_last * others).masked_fill(~is_played, torch.nan)


def numbered(states: Sequence[Sequence[str]]) -> Tensor:
    """Give equal states one number, as (episodes, turns) with -1 past an episode's end."""
    numbers: dict[str, int] = {}
    return pad_sequence([torch.tensor([numbers.setdefault(s, len(numbers)) for s in own]) for own in states], True, -1)
