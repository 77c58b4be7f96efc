"""From rewards to advantages.

`rewards` is (groups, G), over all processes. NaN marks a completion that no reward function scored: it enters no mean,
and gets no advantage.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

EPSILON = 1e-4  # added to a standard deviation, as in TRL


def grpo(rewards: Tensor, scale_rewards: str = "group", **context: Any) -> Tensor:
    """Group-relative advantages (Shao et al., 2024). Dr. GRPO leaves out the division.

    A_i = (r_i - mean(r)) / (std(r) + ε)
    """
    spread = nanstd(rewards.flatten() if scale_rewards == "batch" else rewards)
    return (centred(rewards) / (1 if scale_rewards == "none" else spread + EPSILON)).nan_to_num(0)


def rloo(rewards: Tensor, **context: Any) -> Tensor:
    """Leave-one-out advantages (Ahmadian et al., 2024): each completion's baseline is the mean of the others.

    A_i = r_i - mean(r_j, j ≠ i) = G / (G - 1) × (r_i - mean(r))
    """
    scored = (~rewards.isnan()).sum(dim=1, keepdim=True)
    return (centred(rewards) * scored / (scored - 1).clamp(min=1)).nan_to_num(0)


def reinforce_baseline(rewards: Tensor, **context: Any) -> Tensor:
    """REINFORCE++ with a baseline (Hu et al., 2025): centred within each group, and scaled over the whole batch.

    A_i = d_i / (std(d over the batch) + ε), where d_i = r_i - mean(r)
    """
    differences = centred(rewards)
    return (differences / (nanstd(differences.flatten()) + EPSILON)).nan_to_num(0)


ADVANTAGES: dict[str, Callable[..., Tensor]] = {"grpo": grpo, "rloo": rloo, "reinforce_baseline": reinforce_baseline}


def normalize_then_sum(rewards_per_func: Tensor, weights: Tensor) -> Tensor:
    """Total each function's own group-relative advantages, as in GDPO. The input is (groups, G, functions)."""
    by_function = rewards_per_func.transpose(1, 2)
    normalized = centred(by_function) / (nanstd(by_function) + EPSILON)
    totals = (normalized.transpose(1, 2) * weights).nansum(dim=2)
    return totals.masked_fill(rewards_per_func.isnan().all(dim=2), torch.nan)


def gdpo(rewards_per_func: Tensor, weights: Tensor) -> Tensor:
    """`normalize_then_sum`, standardized over the batch."""
    totals = normalize_then_sum(rewards_per_func, weights)
    return grpo(totals.view(1, -1)).view_as(totals) * has_spread(totals).unsqueeze(1)


def total_rewards(rewards: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of (..., functions) over those that apply, or NaN if none does."""
    return (rewards * weights.to(rewards.device)).nansum(dim=-1).masked_fill(rewards.isnan().all(dim=-1), torch.nan)


def has_signal(rewards: Tensor, weights: Tensor, group_size: int, is_summed_first: bool) -> Tensor:
    """For each completion, whether its group's rewards differ. `rewards` is (completions, functions)."""
    values = total_rewards(rewards, weights).unsqueeze(1) if is_summed_first else rewards * weights.to(rewards.device)
    by_function = values.unflatten(0, (-1, group_size)).transpose(1, 2)
    return has_spread(by_function).any(dim=1).repeat_interleave(group_size)


def has_spread(values: Tensor) -> Tensor:
    """Whether the values along the last dimension differ."""
    return values.nan_to_num(-torch.inf).amax(dim=-1) > values.nan_to_num(torch.inf).amin(dim=-1)


def centred(values: Tensor) -> Tensor:
    """Subtract the mean. Equal values give exactly 0: a rounding error would be blown up by the division."""
    return (values - values.nanmean(dim=-1, keepdim=True)) * has_spread(values).unsqueeze(-1)


def nanstd(values: Tensor) -> Tensor:
    """The sample standard deviation along the last dimension, which is kept. NaN for fewer than two values."""
    count = (~values.isnan()).sum(dim=-1, keepdim=True)
    squares = centred(values).square().nansum(dim=-1, keepdim=True)
    return (squares / (count - 1)).sqrt().masked_fill(count < 2, torch.nan)
