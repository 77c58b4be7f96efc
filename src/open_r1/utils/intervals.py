"""The statistics that results are reported with."""

import math


def wilson_interval(correct: float, total: float) -> tuple[float, float]:
    """Return the 95% interval of an accuracy. Unlike the normal one, it holds near 0 and 1 and on few rows.

    The counts may be fractions, as those of a mean score or of groups are.
    """
    from scipy.stats import binomtest  # slow to import, and most runs never need it

    test = binomtest(0, 1)
    test.k, test.n = correct, total  # the test takes only whole counts, and the interval any
    low, high = test.proportion_ci(method="wilson")
    return float(low), float(high)


def mcnemar_p(gained: int, lost: int) -> float:
    """Return the p-value of the exact two-sided test on the rows where two models differ."""
    from scipy.stats import binomtest

    return float(binomtest(gained, gained + lost).pvalue) if gained + lost else 1.0


def pass_at(k: int, correct: int, samples: int) -> float:
    """Return the chance that k of the samples, drawn without replacement, hold a right one. It is unbiased."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)
