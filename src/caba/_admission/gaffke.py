"""Gaffke's p-value for the hypothesis that the mean difference is at most a threshold.

    p(x, q) = P(−D₀ + Σ D_i·x_i ≤ q),   D ~ Dirichlet(1, …, 1)

It is valid at every sample size for independent, identically distributed differences in [−1, 1], when the
size is fixed beforehand (Gaffke 2005; Vlassis and Thomas 2026). Writing D as normalised exponentials makes
it a race between two sums of them. Three routes compute it, chosen by cost alone.
"""

import math
from functools import lru_cache

import numpy as np

from caba._admission.inversion import probability_not_positive
from caba._admission.sample import Floats, Sample

_MOST_TERMS = 6000
_MOST_CELLS = 3000


def p_value(sample: Sample, threshold: float) -> float:
    """The p-value for mean ≤ `threshold`, which lies strictly between −1 and 1."""
    if (outcomes := sample.outcomes) and all(count.is_integer() for count in outcomes):
        return outcomes_p_value(int(outcomes[0]), int(outcomes[1]), int(outcomes[2]), threshold)
    return _general(sample, threshold)


def _general(sample: Sample, threshold: float) -> float:
    # The extra point at −1 stands for losses too rare to have been seen.
    weights, shapes = np.append(sample.values, -1.0) - threshold, np.append(sample.counts, 1.0)
    above, below = weights > 0, weights < 0
    if not above.any():
        return 1.0
    if (shapes @ above) * (shapes @ below) <= _MOST_CELLS and not (shapes % 1).any():
        times = shapes.astype(np.int64)
        return _race(weights[above].repeat(times[above]), -weights[below].repeat(times[below]))
    if np.log1p(weights[above] / (1 + threshold)) @ shapes[above] < 0.01:
        # The extra point alone wins the race 99 times in 100. The exact figure is slow and of no use.
        return 1.0
    return probability_not_positive(weights, shapes)


def _race(gains: Floats, losses: Floats) -> float:
    """The exact, quadratic recursion."""
    row, against = [1.0] * len(losses), losses.tolist()
    for gain in gains.tolist():
        chance = 0.0
        for j, loss in enumerate(against):
            row[j] = chance = (loss * row[j] + gain * chance) / (gain + loss)
    return row[-1]


@lru_cache(maxsize=2**16)
def outcomes_p_value(wins: int, ties: int, losses: int, threshold: float) -> float:
    """The p-value for pass/fail scores, from a sum of two negative binomial variables."""
    if (losses if threshold <= 0 else wins + ties + losses) > _MOST_TERMS:
        return _general(Sample.of_outcomes(wins=wins, ties=ties, losses=losses), threshold)
    if threshold <= 0:
        first = _failures(wins, (1 - threshold) / 2, losses + 1)
        second = _failures(ties, -threshold, losses + 1)
        return min(1.0, float(first @ second.cumsum()[::-1]))
    if wins == 0:
        return 1.0
    rate = (1 + threshold) / 2
    reaches = _at_least(ties, threshold, wins) + np.append(
        0.0, _failures(ties, threshold, wins)[:0:-1].cumsum()
    )
    return min(1.0, _at_least(losses + 1, rate, wins) + float(_failures(losses + 1, rate, wins) @ reaches))


def _failures(successes: int, rate: float, length: int) -> Floats:
    """The chances of 0 … length − 1 failures before so many successes, at that failure rate."""
    if successes == 0 or rate == 0:
        return np.eye(1, length).ravel()
    return _negative_binomial(successes, math.log1p(-rate), math.log(rate), length)


def _at_least(successes: int, rate: float, failures: int) -> float:
    """The chance of at least so many failures, summed directly because one minus a sum loses small values."""
    if successes == 0:
        return 0.0
    return float(_negative_binomial(failures, math.log(rate), math.log1p(-rate), successes).sum())


def _negative_binomial(successes: int, log_success: float, log_failure: float, length: int) -> Floats:
    logs = np.empty(length)
    logs[0] = successes * log_success
    logs[1:] = np.log1p((successes - 1) / np.arange(1, length)) + log_failure
    return np.asarray(np.exp(logs.cumsum()))
