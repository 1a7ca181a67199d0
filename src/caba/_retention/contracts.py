"""What a step must satisfy.

Every contract computes one figure, and passes if that plus the allowance is within the budget. From some of
the anchors it gives a lower bound on the figure, which can refute a step early. NaN anywhere refutes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from caba._retention.rules import Rule
from caba._retention.scores import Peak, Scores, largest

# The least that an anchor which is not yet scored can add to a mean.
_FLOORS = {"mean": 0.0, "exact-match": -1.0, "bits": -math.inf}
_SUMMABLE = 1e290
_SUSPECTS, _SUSPECTS_OF_A_MEAN = 3, 32


@dataclass(frozen=True)
class Standing(Peak):
    """A limit's figure, or a lower bound on it, and the anchor that sets it or adds most to it."""

    score: float
    limit: "Limit"

    @property
    def fits(self) -> bool:
        return bool(self.limit.admits(self.score))


@dataclass(frozen=True, eq=False)
class Limit:
    """A contract with its budget, on some of the anchors.

    Attributes:
        count: How many anchors it covers; at least one.
        members: Which they are, if not all.
        tag: The tag that has this budget of its own.
        reference: The model that drift is measured from, if not the current one.
    """

    rule: Rule
    budget: float
    allowance: float
    count: int
    members: NDArray[np.bool_] | None = field(default=None, repr=False)
    tag: str | None = None
    reference: str | None = None

    def admits(self, figure: float | NDArray[np.float64]) -> bool | NDArray[np.bool_]:
        # Written as the condition to pass, so that NaN fails.
        return figure + self.allowance <= self.budget

    def own(self, scores: Scores) -> Scores:
        return scores if self.members is None else scores.select(self.members[scores.anchors])

    def values(self, own: Scores) -> NDArray[np.float64]:
        """What each anchor counts for."""
        name = self.rule.name
        if not self.rule.reads_labels:
            if name not in {"anchor-sum", "anchor-mean", "mean"}:
                return own.by_anchor
            total = own.fold(np.add, own.kl)
            return total if name == "anchor-sum" else total / own.counts
        assert own.charged is not None  # noqa: S101
        if name == "exact-match":
            values = np.subtract(*own.fold(np.minimum, own.charged).T)
        elif name == "bits":
            values = own.fold(np.add, own.charged) / own.counts
        else:
            values = own.fold(np.maximum, own.charged)
        return np.where(np.isnan(own.by_anchor), np.nan, values)

    def standing(self, own: Scores) -> Standing:
        """The figure from these of its anchors: exact if they are all, else the least that it can be."""
        values = self.values(own)
        row, spared = int(values.argmax()), self.rule.spared(self.count)
        score = float(values[row])
        if self.rule.averages and score < _SUMMABLE:
            # An exact sum, so that the order in which anchors were scored cannot change a verdict.
            score = self.mean(math.fsum(np.maximum(values, -_SUMMABLE).tolist()), len(values))
        elif self.rule.averages:
            score = score * math.inf
        elif spared and not math.isnan(score):
            row = int(largest(values, spared + 1)[-1])
            score = float(values[row]) if len(values) > spared else 0.0
        peak = own.peak(row)
        return Standing(peak.anchor, peak.position, peak.kl, score, self)

    def over(self, scores: Scores) -> int | None:
        """How many of its anchors are over budget, where an anchor by itself can be."""
        if not self.rule.budgets_divergence:
            return None
        return self.count - int(np.count_nonzero(self.admits(self.values(self.own(scores)))))

    def mean(self, total: float, seen: int) -> float:
        """The least that the mean can be, once some anchors have added up to `total`."""
        unseen = self.count - seen
        return (total + _FLOORS[self.rule.name] * unseen if unseen else total) / self.count


class Tally:
    """One limit's view of one step, batch by batch."""

    def __init__(self, limit: Limit) -> None:
        self._limit, self._spared = limit, limit.rule.spared(limit.count)
        self._kept: list[Scores] = []
        self._seen, self._over, self._total = 0, 0, 0.0

    def refutes(self, scores: Scores) -> Standing | None:
        """Take a batch. A witness that the step fails whatever the other anchors score, or None."""
        limit, own = self._limit, self._limit.own(scores)
        if not len(own.anchors):
            return None
        values = limit.values(own)
        worst = float(values.max())
        if limit.rule.averages:
            self._seen += len(values)
            self._total += float(values.clip(-_SUMMABLE, _SUMMABLE).sum())
            in_doubt = self._seen == limit.count or not limit.admits(limit.mean(self._total, self._seen))
        elif limit.admits(worst):
            return None
        else:
            self._over += len(values) - int(np.count_nonzero(limit.admits(values)))
            in_doubt = self._over > self._spared
        self._kept.append(own)
        if not in_doubt and worst < math.inf:
            return None
        if len(self._kept) > 1:
            self._kept = [Scores.join(self._kept)]
        standing = limit.standing(self._kept[0])
        return None if standing.fits else standing

    def suspects(self) -> list[int]:
        """After a refutation, the anchors likeliest to refute the next step too."""
        (kept,) = self._kept
        most = _SUSPECTS_OF_A_MEAN if self._limit.rule.averages else _SUSPECTS + 2 * self._spared
        return list(kept.anchors[largest(self._limit.values(kept), most)].tolist())


def standings(limits: Sequence[Limit], scores: Scores) -> list[Standing]:
    """Each limit's exact figure, from the scores of every anchor."""
    return [limit.standing(limit.own(scores)) for limit in limits]


def tightest(found: Sequence[Standing]) -> Standing:
    """The one that is furthest over its budget, or nearest to it."""
    excess = np.array([each.score + each.limit.allowance - each.limit.budget for each in found])
    return found[int(excess.argmax())]
