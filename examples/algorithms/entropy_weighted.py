"""GRPO's loss, with more weight on the tokens where the policy was unsure.

--loss_func examples/algorithms/entropy_weighted.py:entropy_weighted
"""

from torch import Tensor

from open_r1.rl.losses import LossSettings, clipped, completion_mean, importance_ratio, kl_estimate


def entropy_weighted(
    log_probs: Tensor,
    old_log_probs: Tensor,
    ref_log_probs: Tensor | None,
    advantages: Tensor,
    entropies: Tensor,
    mask: Tensor,
    settings: LossSettings,
    **context: object,
) -> Tensor:
    """Each token's loss. The weights have a mean of 1 in each completion, and no gradient."""
    weights = (entropies / completion_mean(entropies, mask).clamp(min=1e-6)).detach()
    ratio = importance_ratio(log_probs, old_log_probs, mask, settings.importance_sampling_level)
    loss = weights * clipped(ratio, advantages, settings)
    return loss if ref_log_probs is None else loss + settings.beta * kl_estimate(log_probs, ref_log_probs)
