"""From probabilities to tokens, with one random number for each token.

`multinomial` draws one for each entry of the vocabulary, and its stream depends on which completions are in the batch.
These are drawn ahead, so a completion is the same whichever path samples it and whenever the others finish.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from open_r1.sampling.settings import SamplingSettings, Seeds
from open_r1.utils.errors import UsageError


def draw_ahead(prompts: int, count: int, settings: SamplingSettings, seeds: Seeds) -> Tensor:
    """Draw (tokens, prompts * count) numbers, uniform in [0, 1). Greedy decoding leaves the global generator alone."""
    tokens = settings.max_new_tokens
    if not settings.do_sample:
        return torch.zeros(tokens, prompts * count)
    generators = [torch.Generator().manual_seed(seed) for seed in seeds] if seeds else [None] * prompts
    return torch.cat([torch.rand(tokens, count, generator=rng, dtype=torch.float64) for rng in generators], dim=1)


def policy_log_probs(logits: Tensor, settings: SamplingSettings) -> Tensor:
    """Log-probs as the trainer has them: at the temperature, and over the whole vocabulary, before any filter."""
    return (logits if settings.temperature == 1 else logits / settings.temperature).log_softmax(dim=-1)


def choose(logits: Tensor, draws: Tensor) -> Tensor:
    """Choose each completion's token by inverting its distribution at its draw. -1 if it has no distribution."""
    # In fp32, the sum would stop growing at the vocabulary's rare tokens.
    sums = logits.softmax(dim=-1).cumsum(dim=-1, dtype=torch.float64)
    total = sums[:, -1:]
    chosen = torch.searchsorted(sums, draws.unsqueeze(1) * total, right=True)
    return torch.where(total > 0, chosen, -1).squeeze(1)


@contextmanager
def own_randomness(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Fork the global generators, so that whatever is drawn inside leaves them as they were."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device]):
        if seed is not None:
            torch.manual_seed(seed)
        yield


def check_chosen(tokens: Tensor) -> None:
    if (tokens < 0).any():
        raise UsageError(
            "The model's logits are not finite, so nothing can be sampled. Its weights have diverged, or overflow "
            "in fp16: go back to a checkpoint with a lower --learning_rate, or use --bf16."
        )
