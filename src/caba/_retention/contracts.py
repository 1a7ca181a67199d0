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


@dataclass(frozen=True)
class WorstPosition:
    """Every scored position's divergence, plus the allowance, is within the budget."""

    budget: float
    allowance: float

    def refute(self, seen: Sequence[Scores]) -> Peak | None:
        # Written as the condition to pass, so that NaN fails.
        if seen[-1].kl.max() + self.allowance <= self.budget:
            return None
        return seen[-1].peaks(1)[0]
