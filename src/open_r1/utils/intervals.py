"""The statistics that results are reported with."""

import math
from statistics import NormalDist

_Z = NormalDist().inv_cdf(0.975)


def wilson_interval(correct: float, total: float) -> tuple[float, float]:
    """The 95% interval of an accuracy. Unlike the normal one, it holds near 0 and 1 and on few rows."""
    centre = (correct + _Z**2 / 2) / (total + _Z**2)
    radius = _Z * math.sqrt(correct * (total - correct) / total + _Z**2 / 4) / (total + _Z**2)
    return 0.0 if correct == 0 else centre - radius, 1.0 if correct == total else centre + radius


def mcnemar_p(gained: int, lost: int) -> float:
    """The exact two-sided test on the rows where two models differ."""
    changed = gained + lost
    tail, ways = 0, 1
    for count in range(min(gained, lost) + 1):
        tail, ways = tail + ways, ways * (changed - count) // (count + 1)
    return min(2 * tail / 2**changed, 1.0)


def pass_at(k: int, correct: int, samples: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one. It is unbiased."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)
