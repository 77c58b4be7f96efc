"""PPO's arithmetic. Tensors are (completions, tokens) unless they say otherwise, and `mask` marks the real tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from open_r1.utils.processes import Processes


def token_rewards(rewards: Tensor, log_ratios: Tensor, mask: Tensor, beta: float) -> Tensor:
    """Each token pays for leaving the reference, and the last gets its completion's reward, of (completions,).

    r_t = -β log(π_old / π_ref)_t, plus the reward at the last token
    """
    is_last = mask & (mask.cumsum(dim=1) == mask.sum(dim=1, keepdim=True))
    return torch.where(is_last, rewards.unsqueeze(1), 0) - beta * log_ratios * mask


def generalised_advantages(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """GAE (Schulman et al., 2016). Nothing follows a completion's last token, even if it was cut off.

    A_t = δ_t + γλ A_t+1, where δ_t = r_t + γ V_t+1 - V_t
    """
    values = values * mask
    errors = (rewards + gamma * torch.nn.functional.pad(values[:, 1:], (0, 1)) - values) * mask
    advantages = errors.clone()
    for token in reversed(range(errors.size(1) - 1)):
        advantages[:, token] += gamma * lam * advantages[:, token + 1]
    return advantages


def moments(values: Tensor, mask: Tensor, processes: Processes) -> tuple[float, float]:
    """The mean and the variance over every process's tokens."""
    return moments_of_each([values], mask, processes)[0]


def moments_of_each(tensors: Sequence[Tensor], mask: Tensor, processes: Processes) -> list[tuple[float, float]]:
    """`moments` of several tensors, in one exchange."""
    tokens = torch.stack([values[mask] for values in tensors]).cpu().double()
    sums = torch.stack([torch.ones_like(tokens), tokens, tokens.square()]).sum(dim=2)
    count, total, squares = torch.stack(processes.gather(sums)).sum(dim=0)
    mean = total / count.clamp(min=1)
    return list(zip(mean.tolist(), (squares / count.clamp(min=1) - mean**2).clamp(min=0).tolist(), strict=True))


def whitened(advantages: Tensor, mask: Tensor, processes: Processes) -> Tensor:
    """Give the batch's advantages a mean of 0 and a variance of 1."""
    mean, variance = moments(advantages, mask, processes)
    return (advantages - mean) * (variance + 1e-8) ** -0.5 * mask


def clipped_value_losses(values: Tensor, old_values: Tensor, returns: Tensor, limit: float) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether it was clipped: a value gains nothing by moving more than `limit` in one step.

    loss = max((V - R)², (clip(V, V_old ± limit) - R)²) / 2
    """
    plain = (values - returns).square()
    clipped = (values.clamp(old_values - limit, old_values + limit) - returns).square()
    return torch.maximum(plain, clipped) / 2, clipped > plain
