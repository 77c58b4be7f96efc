"""Half of each group sees noisy images, as in NoisyRollout (Liu et al., 2025).

--images_func examples/algorithms/noisy_images.py:noisy_half --score_original_images

Without the second flag, those completions are also trained on the images that they saw.
"""

import numpy as np
from PIL import Image
from transformers import TrainerState

FIRST_SPREAD = 60  # of the noise, in levels out of 255. It falls to 0 over the run.


def noisy_half(images: list[Image.Image], count: int, trainer_state: TrainerState) -> list[list[Image.Image] | None]:
    """The images of each of `count` completions, or None for the row's own. Equal images are computed once."""
    spread = FIRST_SPREAD * (1 - trainer_state.global_step / trainer_state.max_steps)
    noisy = [with_noise(image, spread) for image in images]
    return [None] * (count - count // 2) + [noisy] * (count // 2)


def with_noise(image: Image.Image, spread: float) -> Image.Image:
    pixels = np.asarray(image)
    noise = np.random.normal(0, spread, pixels.shape)  # the global generator, which a checkpoint saves
    return Image.fromarray((pixels + noise).round().clip(0, 255).astype(np.uint8))
