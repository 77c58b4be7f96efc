"""Weights and masks on a token's advantage. None of them has a gradient. Tensors are as in `losses.py`."""

import math
from typing import Any

import torch
from torch import Tensor

from open_r1.rl.losses import completion_mean
from open_r1.utils.processes import Processes


def high_entropy_mask(entropies: Tensor, mask: Tensor, share: float, processes: Processes) -> Tensor:
    """Keep the `share` of tokens with the highest entropy, over all processes (Wang et al., 2025)."""
    everyones = torch.cat(processes.gather(entropies.detach()[mask].float().cpu()))
    return mask & (entropies >= everyones.quantile(1 - share).item()) if len(everyones) else mask


def off_policy_mask(
    log_probs: Tensor, sampler_log_probs: Tensor, advantages: Tensor, mask: Tensor, threshold: float
) -> Tensor:
    """Drop a negative advantage once the policy has moved far from its completion (DeepSeek-V3.2).

    keep = A ≥ 0, or mean(log π_sampler - log π) ≤ threshold
    """
    drift = completion_mean((sampler_log_probs - log_probs.detach()).nan_to_num(0), mask)
    return (advantages >= 0) | (drift <= threshold)


def sampler_ratio(log_ratios: Tensor, mask: Tensor, settings: Any) -> tuple[Tensor, Tensor]:
    """π_old / π_vLLM for each token or completion: as it is, and truncated or masked at its bounds.

    `log_ratios` is the trainer's log-probs minus vLLM's. Where vLLM gave none, the ratio is 1.
    """
    level, action = settings.vllm_importance_sampling_mode.split("_")
    known = log_ratios.where(mask & ~log_ratios.isnan(), 0)
    ratios = (known.sum(dim=1, keepdim=True) if level == "sequence" else known).exp()
    low, high = settings.vllm_importance_sampling_clip_min, settings.vllm_importance_sampling_clip_max
    bounded = ratios.clamp(low or 0, math.inf if high is None else high)
    return ratios, ratios.where(bounded == ratios, 0) if action == "mask" else bounded


def dropped_tokens(log_ratios: Tensor, mask: Tensor, settings: Any) -> Tensor:
    """Mark the tokens whose `sampler_ratio` is 0. A long product can underflow, in any mode."""
    if not settings.vllm_importance_sampling_correction:
        return torch.zeros_like(mask)
    return mask & (sampler_ratio(log_ratios, mask, settings)[1] == 0)
