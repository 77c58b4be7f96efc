"""Pass@k training (Chen et al., 2025): --advantage_func examples/algorithms/pass_at_k.py:pass_at_k

A set of k completions earns 1 if any of them is right. A completion's advantage is the mean standardized reward of the
sets that it is in, so a wrong one costs little in a group that is mostly right, and the policy keeps exploring.
"""

from math import comb

import torch
from torch import Tensor

K = 4


def pass_at_k(rewards: Tensor, rewards_per_func: Tensor, **context: object) -> Tensor:
    """The first reward function says which completions are right."""
    advantages = torch.zeros_like(rewards)
    for group, verdicts in enumerate(rewards_per_func[:, :, 0]):
        is_right, is_wrong = verdicts >= 0.5, verdicts < 0.5  # an unscored completion is neither
        wrong, scored = int(is_wrong.sum()), int(is_right.sum() + is_wrong.sum())
        if not K <= wrong < scored:  # every set would earn the same
            continue
        mean = 1 - comb(wrong, K) / comb(scored, K)
        mean_with_a_wrong_one = 1 - comb(wrong - 1, K - 1) / comb(scored - 1, K - 1)
        spread = (mean * (1 - mean)) ** 0.5
        advantages[group, is_right] = (1 - mean) / spread
        advantages[group, is_wrong] = (mean_with_a_wrong_one - mean) / spread
    return advantages
