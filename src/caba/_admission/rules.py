"""The tests. Each says whether a sample shows that the mean difference reaches a threshold.

Every level here is one-sided. An upper bound, or a rejection, is the same test on the negated sample.
All assume independent, identically distributed differences in [−1, 1].
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from caba._admission import betting, gaffke
from caba._admission.sample import Sample
from caba._errors import InputError

Schedule = Literal["default", "paper"]
_EDGE = 1 - 1e-12


class Rule(Protocol):
    """A one-sided test, and the confidence bound that inverts it."""

    @property
    def name(self) -> str: ...

    @property
    def schedule(self) -> Schedule:
        """How the error account sets its levels."""

    def passes(self, sample: Sample, threshold: float, level: float) -> bool: ...

    def lower(self, sample: Sample, level: float) -> float: ...


@dataclass(frozen=True)
class _ByPValue:
    """A rule that decides from a p-value, never from a bound found by search."""

    name: str
    p_value: Callable[[Sample, float], float]
    schedule: Schedule = "default"

    def passes(self, sample: Sample, threshold: float, level: float) -> bool:
        # At or above the mean, p is at least 1/e (Grünbaum; Jensen for the bets), which no level reaches.
        return bool(sample.size) and threshold < sample.mean and self.p_value(sample, threshold) <= level

    def lower(self, sample: Sample, level: float) -> float:
        def excess(threshold: float) -> float:
            # On this scale p is nearly linear in the threshold.
            p = max(self.p_value(sample, threshold), 1e-300)
            return math.sqrt(-2 * math.log(level)) - math.sqrt(-2 * math.log(p))

        if not sample.size or sample.mean <= -_EDGE:
            return -1.0
        cost = -math.log(level) / sample.size
        return _last_not_positive(excess, min(sample.mean, _EDGE), sample.deviation * math.sqrt(cost) + cost)


def _last_not_positive(rising: Callable[[float], float], high: float, width: float) -> float:
    """The safe end of a root below `high`, by the Illinois method: the function is never positive there."""
    above = rising(high)
    while (below := rising(low := max(high - width, -_EDGE))) > 0:
        if low == -_EDGE:
            return -1.0
        high, above, width = low, below, 2 * width
    # Aim just inside the safe side, so that converging from either side ends there.
    aim, moved = 2e-10, 0
    below, above = below + aim, above + aim
    while high - low > 1e-12 and below < -aim:
        middle = low + (high - low) * below / (below - above)
        middle = middle if low < middle < high else (low + high) / 2
        value = rising(middle) + aim
        if abs(value) <= aim:
            return middle
        if value < 0:
            low, below, above, moved = middle, value, above / 2 if moved < 0 else above, -1
        else:
            high, above, below, moved = middle, value, below / 2 if moved > 0 else below, 1
    return low


@dataclass(frozen=True)
class _ByBound:
    """A rule of Ma and Wu's audit, whose bound has a closed form. It is not clipped to [−1, 1]."""

    name: str
    bound: Callable[[Sample, float], float]
    schedule: Schedule = "paper"

    def passes(self, sample: Sample, threshold: float, level: float) -> bool:
        return self.lower(sample, level) >= threshold

    def lower(self, sample: Sample, level: float) -> float:
        return self.bound(sample, level) if sample.size else -math.inf


def _hoeffding(sample: Sample, level: float) -> float:
    return sample.mean - math.sqrt(-2 * math.log(level) / sample.size)


def _bernstein(sample: Sample, level: float) -> float:
    """Maurer and Pontil's empirical Bernstein bound, for a range of 2."""
    if sample.size < 2:
        return -math.inf
    cost = math.log(2 / level) / (sample.size - 1)
    return sample.mean - sample.deviation * math.sqrt(2 * cost) - 14 * cost / 3


def _clopper_pearson(sample: Sample, level: float) -> float:
    """The least win rate minus the greatest loss rate, each at half the level."""
    from scipy.special import betainccinv, betaincinv

    if sample.outcomes is None:
        raise InputError(
            "The rule clopper-pearson needs pass/fail scores, with no clusters or repeats. Use gaffke."
        )
    wins, ties, losses = sample.outcomes
    least = betaincinv(wins, ties + losses + 1, level / 2) if wins else 0.0
    most = betainccinv(losses + 1, wins + ties, level / 2) if wins + ties else 1.0
    return float(least - most)


def _betting_p_value(sample: Sample, threshold: float) -> float:
    return math.exp(-max(betting.log_e_value(sample, threshold), 0.0))


@dataclass(frozen=True)
class _Exact:
    """No test: the sample is the whole benchmark, so its mean is the truth about it."""

    name: str = "exact"
    schedule: Schedule = "default"

    def passes(self, sample: Sample, threshold: float, level: float) -> bool:  # noqa: ARG002
        # 5 losses in 100 must not fall either side of a margin of 0.05 by rounding.
        return bool(sample.size) and sample.mean >= threshold - (1 - _EDGE)

    def lower(self, sample: Sample, level: float) -> float:  # noqa: ARG002
        return sample.mean


EXACT: Rule = _Exact()
GAFFKE: Rule = _ByPValue("gaffke", gaffke.p_value)
CLOPPER_PEARSON: Rule = _ByBound("clopper-pearson", _clopper_pearson)
FILE_RULES: dict[str, Rule] = {
    rule.name: rule
    for rule in (
        GAFFKE,
        CLOPPER_PEARSON,
        _ByBound("bernstein", _bernstein),
        _ByBound("hoeffding", _hoeffding),
    )
}
# Not offered for files: their order may follow the outcomes, and two tests invite keeping the better answer.
BETTING: Rule = _ByPValue("betting", _betting_p_value)


def file_rule(name: str) -> Rule:
    """The rule of that name.

    Raises:
        InputError: There is none for files.
    """
    if name not in FILE_RULES:
        raise InputError(f"No rule {name!r} for finished results. Choose one of {', '.join(FILE_RULES)}.")
    return FILE_RULES[name]
