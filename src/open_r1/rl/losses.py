"""Each token's loss, its weights, and how those are averaged.

Tensors are (completions, tokens), or (completions, 1) for what a completion's tokens have in common. `mask` marks the
tokens that have a loss. In the equations, ρ is the importance ratio π / π_old, A the advantage and sg a stop-gradient.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from open_r1.utils.processes import Processes


@dataclass(frozen=True)
class LossSettings:
    """The flags that the loss reads, under TRL's names."""

    loss_type: str = "grpo"
    beta: float = 0.04
    use_bias_correction_kl: bool = False
    epsilon_low: float = 0.2
    epsilon_high: float = 0.2
    delta: float | None = None
    importance_sampling_level: str = "token"
    sapo_temperature_pos: float = 1.0
    sapo_temperature_neg: float = 1.05
    vespo_k_pos: float = 2.0
    vespo_k_neg: float = 3.0
    vespo_lambda_pos: float = 3.0
    vespo_lambda_neg: float = 2.0
    max_completion_length: int = 256
    top_entropy_quantile: float = 1.0
    off_policy_mask_threshold: float | None = None
    router_aux_loss_coef: float = 0.0
    vllm_importance_sampling_correction: bool = False
    vllm_importance_sampling_mode: str = "sequence_mask"
    vllm_importance_sampling_clip_min: float | None = None
    vllm_importance_sampling_clip_max: float | None = 3.0
    max_stale_ratio: float = 2.0


def importance_ratio(log_probs: Tensor, old_log_probs: Tensor, mask: Tensor, level: str = "token") -> Tensor:
    """ρ for each token or, as in GSPO (Zheng et al., 2025), its geometric mean over each completion."""
    log_ratio = log_probs - old_log_probs
    return (completion_mean(log_ratio, mask) if level == "sequence" else log_ratio).exp()


def clipped(ratio: Tensor, advantages: Tensor, settings: LossSettings, **context: Any) -> Tensor:
    """PPO's surrogate (Schulman et al., 2017), with DAPO's separate bounds and an optional cap δ.

    loss = -min(min(ρ, δ) A, clip(ρ, 1 - ε_low, 1 + ε_high) A)
    """
    capped = ratio if settings.delta is None else ratio.clamp(max=settings.delta)
    bounded = ratio.clamp(1 - settings.epsilon_low, 1 + settings.epsilon_high)
    return -torch.minimum(capped * advantages, bounded * advantages)


def cispo(ratio: Tensor, advantages: Tensor, settings: LossSettings, log_probs: Tensor, **context: Any) -> Tensor:
    """CISPO (MiniMax, 2025) clips the weight, so that no token loses its gradient.

    loss = -sg(min(ρ, ε_high)) A log π
    """
    return -ratio.detach().clamp(max=settings.epsilon_high) * advantages * log_probs


def sapo(ratio: Tensor, advantages: Tensor, settings: LossSettings, **context: Any) -> Tensor:
    """SAPO (Gao et al., 2025) has a smooth gate in place of the clip, with one temperature τ for each sign of A.

    loss = -(4 / τ) sigmoid(τ (ρ - 1)) A
    """
    tau = torch.where(advantages > 0, settings.sapo_temperature_pos, settings.sapo_temperature_neg)
    return -4 / tau * torch.sigmoid(tau * (ratio - 1)) * advantages


def vespo(advantages: Tensor, log_probs: Tensor, gamma_weights: Tensor, **context: Any) -> Tensor:
    """VESPO weighs the plain policy gradient of each completion by `vespo_weights`.

    loss = -sg(φ) A log π
    """
    return -gamma_weights * advantages * log_probs


POLICY_LOSSES: dict[str, Callable[..., Tensor]] = {"clipped": clipped, "cispo": cispo, "sapo": sapo, "vespo": vespo}


def vespo_weights(log_ratio: Tensor, advantages: Tensor, mask: Tensor, settings: LossSettings) -> Tensor:
    """A gamma kernel of w, the product of a completion's ratios, with one k and λ for each sign of A.

    φ = w^k exp(λ (1 - w))
    """
    log_w = log_ratio.detach().where(mask, 0).sum(dim=1, keepdim=True).clamp(math.log(1e-8), 20)
    k = torch.where(advantages >= 0, settings.vespo_k_pos, settings.vespo_k_neg)
    decay = torch.where(advantages >= 0, settings.vespo_lambda_pos, settings.vespo_lambda_neg).clamp(min=1e-4)
    return (k * log_w + decay * (1 - log_w.exp())).exp().nan_to_num(0, posinf=0)


def kl_estimate(log_probs: Tensor, ref_log_probs: Tensor) -> Tensor:
    """Schulman's k3 estimate of KL(π ‖ π_ref), which is never negative.

    KL = π_ref / π - log(π_ref / π) - 1
    """
    log_ratio = ref_log_probs - log_probs
    return log_ratio.exp() - log_ratio - 1


def averaging_weights(mask: Tensor, settings: LossSettings, mean_tokens: float) -> Tensor:
    """Each token's weight in its micro-batch's loss. They need no score, so each pass can be trained by itself.

    `mean_tokens` is the number of tokens that have a loss, in an average micro-batch of all those sampled together.
    """
    completions, lengths = len(mask), mask.sum(dim=1, keepdim=True)
    match settings.loss_type:
        case "grpo" | "sapo":  # the mean of each completion's mean
            return mask / (completions * lengths.clamp(min=1))
        case "dapo" | "cispo" | "vespo":  # the mean over all tokens
            return mask / mean_tokens
        case "bnpo":  # the mean over this micro-batch's tokens
            return mask / lengths.sum().clamp(min=1)
        case "dr_grpo":  # a constant, which favours no length
            return mask / (completions * settings.max_completion_length)
        case "luspo":  # the mean of each completion's sum
            return mask / completions
    raise ValueError(f"There is no loss_type {settings.loss_type}.")


def completion_mean(values: Tensor, mask: Tensor) -> Tensor:
    """(completions, 1): the mean over each one's tokens."""
    return values.where(mask, 0).sum(dim=1, keepdim=True) / mask.sum(dim=1, keepdim=True).clamp(min=1)


# Weights and masks on a token's advantage. None of them has a gradient.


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


def stale_ratio(log_ratios: Tensor, settings: LossSettings) -> Tensor:
    """The weight of a token that older weights μ drew: decoupled PPO's (Hilton et al., 2022), truncated at C.

    L = sg(min(π_old / μ, C)) · L(ρ, A)

    π_old is the policy at the batch's first update, so the clip still keeps π near a recent policy, and not near μ.
    `log_ratios` is log π_old - log μ.
    """
    return log_ratios.exp().clamp(max=settings.max_stale_ratio)


def dropped_tokens(log_ratios: Tensor, mask: Tensor, settings: Any) -> Tensor:
    """Mark the tokens whose `sampler_ratio` is 0. A long product can underflow, in any mode."""
    if not settings.vllm_importance_sampling_correction:
        return torch.zeros_like(mask)
    return mask & (sampler_ratio(log_ratios, mask, settings)[1] == 0)
