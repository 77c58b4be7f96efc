"""PPO's arithmetic. Tensors are (completions, tokens) unless they say otherwise, and `mask` marks the real tokens."""

import torch
from torch import Tensor

from open_r1.processes import Processes


def token_rewards(rewards: Tensor, log_ratios: Tensor, mask: Tensor, beta: float) -> Tensor:
    """Each token pays for leaving the reference, and the last gets its completion's reward, of (completions,)."""
    is_last = mask & (mask.cumsum(dim=1) == mask.sum(dim=1, keepdim=True))
    return torch.where(is_last, rewards.unsqueeze(1), 0) - beta * log_ratios * mask


def generalised_advantages(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """GAE (Schulman et al., 2016). Nothing follows a completion's last token, even if it was cut off."""
    values = values * mask
    errors = (rewards + gamma * torch.nn.functional.pad(values[:, 1:], (0, 1)) - values) * mask
    advantages = errors.clone()
    for token in reversed(range(errors.size(1) - 1)):
        advantages[:, token] += gamma * lam * advantages[:, token + 1]
    return advantages


def moments(values: Tensor, mask: Tensor, processes: Processes) -> tuple[float, float]:
    """The mean and the variance over every process's tokens."""
    own = values[mask].cpu().double()
    shares = processes.gather((len(own), own.sum().item(), own.square().sum().item()))
    count, total, squares = map(sum, zip(*shares, strict=True))
    mean = total / max(count, 1)
    return mean, max(squares / max(count, 1) - mean**2, 0.0)


def whitened(advantages: Tensor, mask: Tensor, processes: Processes) -> Tensor:
    mean, variance = moments(advantages, mask, processes)
    return (advantages - mean) * (variance + 1e-8) ** -0.5 * mask


def clipped_value_losses(values: Tensor, old_values: Tensor, returns: Tensor, limit: float) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether it was clipped: a value gains nothing by moving more than `limit` in one step."""
    plain = (values - returns).square()
    clipped = (values.clamp(old_values - limit, old_values + limit) - returns).square()
    return torch.maximum(plain, clipped) / 2, clipped > plain
