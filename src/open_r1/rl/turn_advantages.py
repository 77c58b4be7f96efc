"""From the rewards of an episode's turns to an advantage for each turn.

`rewards` is (groups, G, turns), with NaN past an episode's end. An episode's turns add up to its total reward.
"""

import torch
from torch import Tensor

from open_r1.rl.advantages import grpo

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
