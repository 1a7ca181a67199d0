"""The largest step that a contract lets through.

The answer is exhaustive search's, whatever the shape of the curve: a step is refused only with a witness,
and kept only once every anchor is scored. The order of the anchors affects the cost alone.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from caba._retention.contracts import Limit, Standing, Tally
from caba._retention.scores import Indices, Peak, Scores
from caba._retention.steps import CONTINUOUS_PARTS

_REFUTATIONS_REMEMBERED = 4

Glance = Callable[[float, Indices], Iterator[Scores]]


class Probe(Protocol):
    """All that the search sees of the models."""

    def __call__(self, step: float, anchors: Indices, /) -> Iterator[Scores]:
        """Score the anchors at a step, about in their order, one batch at a time and only when asked."""

    def revisit(self, step: float, peak: Peak) -> Peak:
        """Score one position again, at another step."""


@dataclass
class Outcome:
    """What a search found.

    Attributes:
        step: The step kept, or 0.
        scores: Every anchor's scores at that step, or None.
        witnesses: For each larger step, what refutes it.
        tried: Every step at which an anchor was scored.
    """

    step: float = 0.0
    scores: Scores | None = None
    witnesses: dict[float, Standing] = field(default_factory=dict)
    tried: set[float] = field(default_factory=set)


class Search:
    """A search over `count` anchors, for a step that passes every limit.

    `glance` scores the first positions of anchors. Fine-tuning moves the start of a reply most, so most
    steps that fail do so there. A glance can refute a step, and counts for nothing in keeping one.
    """

    def __init__(
        self, probe: Probe, limits: Sequence[Limit], count: int, glance: Glance | None = None
    ) -> None:
        self._probe, self._limits, self._count = probe, limits, count
        self._glance, self._glanced = glance, 0
        self._suspects: list[int] = []
        self._resume = 0
        self._outcome = Outcome()

    def down(self, steps: Iterable[float]) -> Outcome:
        """Walk down `steps`, trying first the anchors that refuted earlier ones."""
        outcome, witness = self._outcome, None
        for step in steps:
            # The last witness refutes most steps, at the cost of one position.
            found = (witness and self._revisit(step, witness)) or self._scan(step)
            if isinstance(found, Scores):
                outcome.step, outcome.scores = step, found
                break
            outcome.witnesses[step] = witness = found
        return outcome

    def refine(self, *, min_step: float, moves: Callable[[float], bool]) -> Outcome:
        """After `down`, close in on the edge between the step kept and the next one up.

        It finds the largest step of all if the scores are monotone. Either way, what it keeps was scored in
        full, and is no smaller than before.
        """
        outcome = self._outcome
        if not outcome.witnesses:
            return outcome
        refuted = min(outcome.witnesses)
        witness, kept = outcome.witnesses[refuted], None
        low = max(math.floor(outcome.step * CONTINUOUS_PARTS), math.ceil(min_step * CONTINUOUS_PARTS) - 1)
        high = math.ceil(refuted * CONTINUOUS_PARTS)
        while high - low > 1:
            if witness.limit.rule.name == "worst-position":
                # One position finds its own edge cheaply. Only there need the others be scored.
                high, witness = self._edge(low, high, witness)
                trial = high - 1
            else:
                trial = (low + high) // 2
            if trial == low:
                break
            found = self._scan(trial / CONTINUOUS_PARTS)
            if isinstance(found, Scores):
                low, kept = trial, found
            else:
                high, witness = trial, found
        if kept and low / CONTINUOUS_PARTS > outcome.step and moves(low / CONTINUOUS_PARTS):
            outcome.step, outcome.scores = low / CONTINUOUS_PARTS, kept
        if outcome.step < high / CONTINUOUS_PARTS < refuted:
            outcome.witnesses[high / CONTINUOUS_PARTS] = witness
        return outcome

    def _edge(self, low: int, high: int, witness: Standing) -> tuple[int, Standing]:
        found: dict[int, Standing | None] = {}

        def refuted(parts: int) -> bool:
            found[parts] = self._revisit(parts / CONTINUOUS_PARTS, witness)
            return found[parts] is not None

        edge = bisect_left(range(high), True, lo=low + 1, key=refuted)
        return edge, found.get(edge) or witness

    def _revisit(self, step: float, witness: Standing) -> Standing | None:
        limit = witness.limit
        if limit.rule.name != "worst-position":
            return None
        self._outcome.tried.add(step)
        peak = self._probe.revisit(step, witness)
        return (
            None if limit.admits(peak.kl) else Standing(peak.anchor, peak.position, peak.kl, peak.kl, limit)
        )

    def _scan(self, step: float) -> Scores | Standing:
        self._outcome.tried.add(step)
        seen, tallies, suspects = [], list(map(Tally, self._limits)), self._suspects
        others = np.delete(np.arange(self._count), suspects)
        for group, glances in ((np.array(suspects, np.intp), False), (_from(self._resume, others), True)):
            if glances and (witness := self._at_a_glance(step, others)):
                return witness
            for scores in self._probe(step, group) if len(group) else ():
                seen.append(scores)
                if scores.anchors[-1] not in suspects:
                    self._resume = int(scores.anchors[-1]) + 1
                for tally in tallies:
                    if witness := tally.refutes(scores):
                        worst = tally.suspects()
                        most = _REFUTATIONS_REMEMBERED * max(3, len(worst))
                        self._suspects = list(dict.fromkeys([*worst, *suspects]))[:most]
                        return witness
        return _whole(seen, self._count)

    def _at_a_glance(self, step: float, anchors: Indices) -> Standing | None:
        tallies = [Tally(limit) for limit in self._limits if limit.rule.name == "worst-position"]
        for scores in self._glance(step, _from(self._glanced, anchors)) if self._glance and tallies else ():
            self._glanced = int(scores.anchors[-1]) + 1
            for tally in tallies:
                if witness := tally.refutes(scores):
                    return witness
        return None


def measure(step: float, probe: Probe, count: int) -> Scores:
    """Score every anchor at one step."""
    return _whole(list(probe(step, np.arange(count))), count)


def _from(resume: int, anchors: Indices) -> Indices:
    """Carry on where the last scan stopped: the anchors before that point passed a larger step."""
    return np.roll(anchors, -np.searchsorted(anchors, resume))


def _whole(seen: list[Scores], count: int) -> Scores:
    scores = Scores.join(seen)
    if not np.array_equal(scores.anchors, np.arange(count)) or scores.counts.sum() != len(scores.kl):
        raise RuntimeError("The probe did not score every position of every anchor exactly once.")
    return scores
