"""PAPO (Wang et al., 2025): GRPO, and a reward for tokens that become less likely once the image is masked.

--contrast_images_func examples/algorithms/papo.py:masked --loss_func examples/algorithms/papo.py:papo
"""

import numpy as np
from PIL import Image

from open_r1.rl.losses import clipped, importance_ratio, kl_estimate

PATCH, MASKED_SHARE = 14, 0.6
PERCEPTION_WEIGHT, ENTROPY_WEIGHT = 0.01, 0.03


def masked(images: list[Image.Image]) -> list[Image.Image]:
    return [_masked(np.asarray(image)) for image in images]


def _masked(pixels: np.ndarray) -> Image.Image:
    rows, columns = (np.arange(side) // PATCH for side in pixels.shape[:2])
    is_kept = np.random.random((rows[-1] + 1, columns[-1] + 1)) >= MASKED_SHARE  # a checkpoint saves this generator
    return Image.fromarray(pixels * is_kept[rows][:, columns, None])


def papo(log_probs, old_log_probs, ref_log_probs, contrast_log_probs, advantages, mask, settings):
    """Each token's loss. The two entropies keep the model from raising the perception term by writing nonsense."""
    loss = clipped(importance_ratio(log_probs, old_log_probs, mask), advantages, settings)
    perception = kl_estimate(log_probs, contrast_log_probs.minimum(log_probs.detach() + 20)).clamp(max=10)
    loss = loss - PERCEPTION_WEIGHT * perception - ENTROPY_WEIGHT * (log_probs + contrast_log_probs)
    return loss if ref_log_probs is None else loss + settings.beta * kl_estimate(log_probs, ref_log_probs)
