"""The utility key, laid out: each task's interval against its threshold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from caba._receipts.entries import ClaimRecord
from caba._report.scales import Linear

MOST_INTERVALS = 50


@dataclass(frozen=True)
class Interval:
    """One comparison, and the axis that it is drawn on.

    Attributes:
        own_axis: Its scores are in units of their own, so it shares no axis with the others.
    """

    claim: ClaimRecord
    axis: Linear
    own_axis: bool

    @property
    def name(self) -> str:
        return claim_name(self.claim)

    @property
    def exact(self) -> bool:
        return self.claim.evidence == "benchmark"

    def number(self, value: float) -> str:
        """A difference, with its sign and with places to suit the axis."""
        places = max(0, 2 - math.floor(math.log10(self.axis.high - self.axis.low))) if self.own_axis else 3
        return f"{value:+.{places}f}".replace("-", "−") if value else "0"


def claim_name(claim: ClaimRecord) -> str:
    """Its task, metric and slice."""
    return " / ".join(filter(None, (claim.task, claim.metric, claim.slice)))


def intervals_of(claims: Sequence[ClaimRecord]) -> list[Interval]:
    """The comparisons that failed, then those still open, then the rest; at most `MOST_INTERVALS`."""
    ranked = sorted(
        claims,
        key=lambda c: (("fail", "open", "pass").index(c.status), c.role != "new", c.lower - c.threshold),
    )[:MOST_INTERVALS]
    shared = _axis([claim for claim in ranked if _is_share(claim)])
    return [Interval(c, shared, False) if _is_share(c) else Interval(c, _axis([c]), True) for c in ranked]


def _values(claim: ClaimRecord) -> tuple[float, ...]:
    # Past the threshold there must be room to show the side that fails.
    return claim.lower, claim.upper, claim.difference, 1.3 * claim.threshold


def _axis(claims: Sequence[ClaimRecord]) -> Linear:
    values = [value for claim in claims for value in _values(claim)]
    return Linear.over([*values, -0.1 * max(values, default=0)], ticks=5)


def _is_share(claim: ClaimRecord) -> bool:
    scores = (claim.baseline_score, claim.candidate_score, claim.lower, claim.upper)
    return all(abs(score or 0) <= 1 for score in scores)
