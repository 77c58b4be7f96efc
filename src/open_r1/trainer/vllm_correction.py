"""Which tokens TRL's importance correction takes out of the loss.

TRL's own `sampling/frac_modified_importance_sampling_ratio` is another number: it counts completions in the
sequence modes, ratios that are only truncated, and completions that we never score.
"""

import math

import torch
import trl
from torch import Tensor


def dropped_tokens(log_ratios: Tensor, mask: Tensor, args: trl.GRPOConfig) -> Tensor:
    """The tokens of `mask` whose weight is 0. `log_ratios` is the trainer's log-probs minus vLLM's.

    All three tensors are (completions, tokens).
    """
    if not args.vllm_importance_sampling_correction:
        return torch.zeros_like(mask)
    level, action = args.vllm_importance_sampling_mode.split("_")
    known = log_ratios.where(mask & ~log_ratios.isnan(), 0)
    ratios = (known.sum(dim=1, keepdim=True) if level == "sequence" else known).exp()
    low, high = args.vllm_importance_sampling_clip_min, args.vllm_importance_sampling_clip_max
    bounded = ratios.clamp(low or 0, math.inf if high is None else high)
    is_zero = bounded == 0  # a long product can underflow, in any mode
    return mask & (is_zero | (bounded != ratios) if action == "mask" else is_zero)
