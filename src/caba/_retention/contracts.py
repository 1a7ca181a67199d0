"""What a step must satisfy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from caba._retention.scores import Peak, Scores


class Contract(Protocol):
    """A rule that can refute a step before all of its anchors are scored."""

    def refute(self, seen: Sequence[Scores]) -> Peak | None:
        """A witness that the step fails whatever the other anchors score, or None.

        Called once after each batch, with all of the step's batches so far.
        """

    def broken_by(self, peak: Peak) -> bool:
        """Whether this one position refutes a step by itself."""


@dataclass(frozen=True)
class WorstPosition:
    """Every scored position's divergence, plus the allowance, is within the budget."""

    budget: float
    allowance: float

    def refute(self, seen: Sequence[Scores]) -> Peak | None:
        return seen[-1].peaks(1)[0] if self._exceeds(seen[-1].kl.max()) else None

    def broken_by(self, peak: Peak) -> bool:
        return self._exceeds(peak.kl)

    def _exceeds(self, kl: float) -> bool:
        # Written as the condition to pass, so that NaN fails.
        return not kl + self.allowance <= self.budget
