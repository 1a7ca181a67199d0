"""The live test's state: which pair to draw next, and what the pairs counted so far show.

It sees scores only. Whoever runs the episodes must count every pair, in the order of launch.
"""

import math
from collections.abc import Sequence

import numpy as np

from caba._admission.account import ErrorAccount, Levels
from caba._admission.betting import WEIGHTS, log_returns
from caba._admission.contract import Claim
from caba._admission.decision import Comparison, Status, conclude, levels_for
from caba._admission.evidence import Evidence
from caba._admission.rules import BETTING
from caba._admission.sample import Floats

_SEED_BLOCK = 256


class Stream:
    """One claim's pairs, with three e-values: that it holds, that it fails, and that nothing is lost."""

    def __init__(self, claim: Claim, levels: Levels, entropy: Sequence[int]) -> None:
        self.claim = claim
        self.status: Status = "open"
        self.no_worse = False
        self.scores: list[tuple[float, float]] = []
        self.launched = 0
        self._total = 0.0
        self._seeds: list[int] = []
        self._random = np.random.default_rng(entropy)
        # Each row starts at its level, so that it crosses at 1.
        self._log_wealth = np.log([[levels.accept], [levels.reject], [levels.promote]]) + 0 * WEIGHTS
        self._known: dict[tuple[float, float], tuple[float, Floats]] = {}

    def seed(self, index: int) -> int:
        """The seed of a pair. Seeds are drawn with replacement, which makes the pairs independent."""
        while index >= len(self._seeds):
            self._seeds += self._random.integers(2**31, size=_SEED_BLOCK).tolist()
        return self._seeds[index]

    @property
    def may_be_promoted(self) -> bool:
        return self.claim.role == "protected" and not self.no_worse and self._total > 0

    def count(self, comparator: float, candidate: float) -> None:
        """Count the next pair. A claim that has passed or failed stays so."""
        scores = comparator, candidate
        difference, returns = self._known.get(scores) or self._returns(scores)
        self.scores.append(scores)
        self._total += difference
        self._log_wealth += returns
        holds, fails, no_worse = (np.exp(np.minimum(self._log_wealth, 50.0)) @ WEIGHTS).tolist()
        if self.status == "open":
            self.status = "pass" if holds >= 1 else "fail" if fails >= 1 else "open"
        self.no_worse |= no_worse >= 1

    def _returns(self, scores: tuple[float, float]) -> tuple[float, Floats]:
        x, q = self.claim.scale.differences(*np.array(scores)[:, None]), self.claim.scaled_threshold
        result = float(x[0]), np.concatenate([log_returns(x, q), log_returns(-x, -q), log_returns(x, 0.0)])
        if len(self._known) < 64:
            self._known[scores] = result
        return result

    def evidence(self) -> Evidence:
        comparator, candidate = np.array(self.scores, dtype=np.float64).reshape(-1, 2).T
        seeds = np.array([self.seed(index) for index in range(len(self.scores))])
        differences = self.claim.scale.differences(comparator, candidate)
        # With a clip and no range, a failed episode scores ±∞, which has no place in a mean.
        finite = tuple(np.where(np.isfinite(side), side, math.nan) for side in (comparator, candidate))
        return Evidence(self.claim, differences, seeds, (finite[0], finite[1]))


class Attempt:
    """The streams of one attempt. Each attempt's seeds differ, even under one `seed`."""

    def __init__(self, claims: Sequence[Claim], account: ErrorAccount, seed: int) -> None:
        self._account = account
        levels = levels_for(account, BETTING, claims)
        self.streams = [Stream(c, levels, [seed, account.attempts, n]) for n, c in enumerate(claims)]

    def next_stream(self, *, promote: bool) -> Stream | None:
        """The open stream with the fewest pairs; after an acceptance, one that may yet be promoted."""
        wanting = [stream for stream in self.streams if stream.status != "pass"]
        if any(stream.status == "fail" for stream in wanting):
            return None
        if promote and not wanting:
            wanting = [stream for stream in self.streams if stream.may_be_promoted]
        return min(wanting, key=lambda stream: stream.launched, default=None)

    def result(self) -> Comparison:
        return conclude(
            [stream.evidence() for stream in self.streams],
            [stream.status for stream in self.streams],
            [stream.no_worse for stream in self.streams],
            rule=BETTING,
            account=self._account,
        )
