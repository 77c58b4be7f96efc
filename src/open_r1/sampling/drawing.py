"""From probabilities to tokens, with random numbers that depend only on the completion and the position.

Each token runs an exponential race, which is the Gumbel-max trick: the least E / p wins, with E ~ Exp(1). If rounding
changes p a little, the winner rarely changes. Inverting the distribution function would shift every later token's
interval.

A number for each entry of the vocabulary would cost more than the softmax. So token t runs in lane t mod K: first the
lanes race with their sums, and then the winning lane's tokens. That is the same distribution, from about 2 √V numbers.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.functional import pad

from open_r1.sampling.settings import SamplingSettings, Seeds
from open_r1.sharing.transfers import to_device
from open_r1.utils.errors import UsageError


def _as_int64(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


# SplitMix64's constants (Steele et al., 2014). The nth number of its stream needs none of the earlier ones.
_INCREMENT, _FIRST_FACTOR, _SECOND_FACTOR = map(_as_int64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
KEY_STEP = _as_int64(_INCREMENT << 16)  # from one position's key to the next, with room for 65,536 numbers between
_TO_BELOW_ONE = 2.0**-63 * (1 - 2.0**-23)  # even after rounding to fp32


def seed_of(*parts: object) -> int:
    """Hash the parts into 63 bits."""
    return int.from_bytes(hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()) >> 1


def completion_keys(prompts: int, count: int, settings: SamplingSettings, seeds: Seeds) -> list[list[int]]:
    """Give `count` keys for each prompt. Without `seeds` they come from the global generator, unless none is needed."""
    if seeds is None:
        seeds = torch.randint(2**62, (prompts,)).tolist() if settings.do_sample else [0] * prompts
    return [[seed_of(seed, member) for member in range(count)] for seed in seeds]


def key_at(key: int, position: int) -> int:
    """The key of a completion's token at this position."""
    return _as_int64(key + position * KEY_STEP)


def lane_count(vocabulary: int) -> int:
    """A power of two near the vocabulary's square root, and a divisor of it if there is one nearby."""
    root = 1 << vocabulary.bit_length() // 2
    return divisor if 4 * (divisor := math.gcd(vocabulary, root)) >= root else root


class Race:
    """Draws tokens from one vocabulary on one device. It reads nothing back, so it can be recorded."""

    def __init__(self, vocabulary: int, device: torch.device) -> None:
        self._lanes = lane_count(vocabulary)
        self._gap = -vocabulary % self._lanes
        numbers = self._lanes + (vocabulary + self._gap) // self._lanes
        self._offsets = to_device(torch.arange(numbers) * _INCREMENT, device)

    def choose(self, logits: Tensor, keys: Tensor) -> Tensor:
        """Draw a token for each row of `logits` with its key. It is -1 if the row has no distribution."""
        probabilities = logits.softmax(dim=-1)
        if self._gap:
            probabilities = pad(probabilities, (0, self._gap))
        by_lane = probabilities.unflatten(1, (-1, self._lanes))  # (rows, tokens in a lane, lanes)
        # This is −E. Rare tokens win with a small E, and near 0 fp32 has the precision for it.
        noise = torch.log1p(_mixed(keys.unsqueeze(1) + self._offsets) * -_TO_BELOW_ONE)
        lane = (by_lane.sum(dim=1) / noise[:, : self._lanes]).argmin(dim=1)
        in_lane = by_lane.gather(2, lane.view(-1, 1, 1).expand(-1, by_lane.size(1), 1)).squeeze(2)
        score, index = (in_lane / noise[:, self._lanes :]).min(dim=1)
        return torch.add(lane, index, alpha=self._lanes).masked_fill_(score.isnan(), -1)


def _mixed(bits: Tensor) -> Tensor:
    """SplitMix64's mixing. With torch's signed shifts it gives 63 bits."""
    bits = (bits ^ (bits >> 30)) * _FIRST_FACTOR
    bits = (bits ^ (bits >> 27)) * _SECOND_FACTOR
    return bits ^ (bits >> 31)


def policy_log_probs(logits: Tensor, settings: SamplingSettings) -> Tensor:
    """Log-probs as the trainer has them: at the temperature, and over the whole vocabulary, before any filter."""
    return (logits if settings.temperature == 1 else logits / settings.temperature).log_softmax(dim=-1)


@contextmanager
def own_randomness(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Fork the global generators, so that whatever is drawn inside leaves them as they were."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device]):
        if seed is not None:
            torch.manual_seed(seed)
        yield


def check_chosen(tokens: Sequence[int]) -> None:
    if min(tokens) < 0:
        raise UsageError(
            "The model's logits are not finite, so nothing can be sampled. Its weights have diverged, or overflow "
            "in fp16: go back to a checkpoint with a lower --learning_rate, or use --bf16."
        )
