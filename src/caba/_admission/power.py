"""How likely a test is to pass, and how many pairs make it likely.

A law is given as a sample of any size, of which only the proportions matter. Nothing here decides a verdict.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from statistics import NormalDist

import numpy as np

from caba._admission.betting import log_returns
from caba._admission.rules import Rule
from caba._admission.sample import Floats, Sample

MOST_PAIRS = 10**8
"""Where searches give up."""

_EXACT_VARIANCE = 400
_NEGLIGIBLE = 1e-7


def fewest(enough: Callable[[int], bool], *, start: int = 1, tolerance: float = 0.0) -> int | None:
    """A number of pairs that is enough while one fewer is not, or None if `MOST_PAIRS` are too few."""
    low, high = 0, start
    while not enough(high):
        if high >= MOST_PAIRS:
            return None
        low, high = high, min(2 * high, MOST_PAIRS)
    while high - low > max(1, tolerance * high):
        middle = (low + high) // 2
        low, high = (low, middle) if enough(middle) else (middle, high)
    return high


def least_pairs(rule: Rule, threshold: float, level: float) -> int | None:
    """The pairs needed with no noise: by an unchanged task, or by one that must gain and always wins."""
    law = Sample.of_outcomes(wins=threshold >= 0, ties=threshold < 0, losses=0)
    return fewest(lambda size: rule.passes(law.resized(size), threshold, level))


def pairs_for_power(rule: Rule, law: Sample, threshold: float, level: float, power: float) -> int | None:
    """About how many pairs pass with that probability, and no fewer than the law was estimated from."""
    if law.mean <= threshold:
        return None
    slack = NormalDist().inv_cdf(power) * law.deviation

    def enough(size: int) -> bool:
        shifted = threshold + slack / math.sqrt(size)
        return size >= law.size and shifted < law.mean and rule.passes(law.resized(size), shifted, level)

    # No rule manages with half of what the normal approximation asks.
    normal = ((slack - NormalDist().inv_cdf(level) * law.deviation) / max(law.mean - threshold, 1e-9)) ** 2
    start = max(int(min(normal / 2, MOST_PAIRS)), round(law.size), 1)
    return fewest(enough, start=start, tolerance=0.02)


def chance_of_passing(rule: Rule, law: Sample, size: int, threshold: float, level: float) -> float:
    """By enumeration for pass/fail scores with few disagreements, otherwise by a normal approximation."""
    if size == 0:
        return 0.0
    if law.deviation == 0:
        return float(rule.passes(law.resized(size), threshold, level))
    if law.outcomes and size * law.deviation**2 <= _EXACT_VARIANCE:
        return _enumerate(rule, law, size, threshold, level)
    spare = rule.lower(law.resized(size), level) - threshold
    return NormalDist().cdf(spare * math.sqrt(size) / law.deviation)


def _enumerate(rule: Rule, law: Sample, size: int, threshold: float, level: float) -> float:
    """Walk the staircase of the fewest wins that pass at each number of losses."""
    from scipy.special import bdtrc

    def passes(wins: int, losses: int) -> bool:
        sample = Sample.of_outcomes(wins=wins, ties=size - wins - losses, losses=losses)
        return rule.passes(sample, threshold, level)

    win, tie, loss = (float(law.counts[law.values == value].sum()) for value in (1, 0, -1))
    likely, chances = _binomial(size, loss / law.size)
    least = int(likely[0])
    total, wins = 0.0, bisect_left(range(size - least + 1), True, key=lambda wins: passes(wins, least))
    for losses, chance in zip(likely.tolist(), chances.tolist(), strict=True):
        rest = size - losses
        while wins <= rest and not passes(wins, losses):
            wins += 1
        if wins > rest:
            break
        reach = float(bdtrc(wins - 1, rest, win / (win + tie))) if wins else 1.0
        total += chance * reach
        if reach < _NEGLIGIBLE:
            break
    return total


def _binomial(size: int, rate: float) -> tuple[np.ndarray, Floats]:
    """The counts that are not negligible, and their chances."""
    from scipy.special import bdtr

    reach = 6 * math.sqrt(size * rate * (1 - rate)) + 8
    counts = np.arange(max(0, int(size * rate - reach)), min(size, int(size * rate + reach)) + 1)
    chances = np.diff(bdtr(counts, size, rate), prepend=0.0)
    return counts[chances > _NEGLIGIBLE], chances[chances > _NEGLIGIBLE]


def information(law: Sample, threshold: float) -> float:
    """The least KL divergence, in nats a pair, from the law to one whose mean is the threshold."""
    low, high = 0.0, 1.0
    # The growth rate of a bet is concave in its size.
    for _ in range(8):
        bets = np.linspace(low, high, 17)
        growth = law.counts @ log_returns(law.values, threshold, bets) / law.size
        best = int(growth.argmax())
        low, high = bets[max(best - 1, 0)], bets[min(best + 1, 16)]
    return float(growth[best])
