"""The largest step that a contract lets through.

The answer is exhaustive search's, whatever the shape of the curve: a step is refused only with a witness,
and kept only once every anchor is scored. The order of the anchors affects the cost alone.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from caba._retention.contracts import Limit, Standing, Tally
from caba._retention.scores import Indices, Peak, Scores
from caba._retention.steps import CONTINUOUS_PARTS

_REFUTATIONS_REMEMBERED = 4


class Probe(Protocol):
    """All that the search sees of the models."""

    def __call__(self, step: float, anchors: Indices, /) -> Iterator[Scores]:
        """Score the anchors at a step, about in their order, one batch at a time and only when asked."""

    def revisit(self, step: float, peak: Peak) -> Peak:
        """Score one position again, at another step."""


@dataclass(frozen=True)
class Refuters:
    """Cheap ways to refute a step. They count for nothing in keeping one.

    Attributes:
        glance: Scores the first positions of anchors. Fine-tuning moves the start of a reply most, so most
            steps that fail do so there.
        glanced: The anchors to glance at, cheapest first.
        sweep: Scores one position at any of several steps, in one pass.
    """

    glance: Callable[[float, Indices], Iterator[Scores]] = lambda *_: iter(())
    glanced: Sequence[int] = ()
    sweep: Callable[[Sequence[float], Peak], dict[float, float]] = lambda *_: {}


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
    """A search over `count` anchors, for a step that passes every limit."""

    def __init__(
        self, probe: Probe, limits: Sequence[Limit], count: int, refuters: Refuters | None = None
    ) -> None:
        self._probe, self._limits, self._count = probe, limits, count
        self._refuters = refuters or Refuters()
        self._queue = np.array(self._refuters.glanced, np.intp)
        self._swept: dict[tuple[float, int, int], float] = {}
        self._suspects: list[int] = []
        self._resume = 0
        self._outcome = Outcome()

    def down(self, steps: Sequence[float], moves: Callable[[float], bool] = lambda _: True) -> Outcome:
        """Walk down the steps that change a weight, trying first the anchors that refuted earlier ones."""
        outcome, witness, refuted = self._outcome, None, 1.0
        for n, step in enumerate(steps):
            if not (witness and self._sweeps(steps[n:], witness, refuted)) and not moves(step):
                continue
            # The last witness refutes most steps, at the cost of one position.
            found = (witness and self._revisit(step, witness)) or self._scan(step)
            if isinstance(found, Scores):
                outcome.step, outcome.scores = step, found
                break
            outcome.witnesses[step], witness, refuted = found, found, step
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

    def _sweeps(self, steps: Sequence[float], witness: Standing, refuted: float) -> bool:
        """Whether a sweep has scored the witness at the first of these steps, which then changes a weight."""
        place, limit = (witness.anchor, witness.position), witness.limit
        if limit.rule.name == "worst-position" and (steps[0], *place) not in self._swept:
            # A large drift shrinks about in proportion to the step. A wrong guess costs only time.
            likely = [step for step in steps if not limit.admits(witness.kl * step / refuted)]
            found = self._refuters.sweep(likely, witness) if len(likely) > 1 else {}
            self._swept |= {(step, *place): kl for step, kl in found.items()}
        return (steps[0], *place) in self._swept

    def _revisit(self, step: float, witness: Standing) -> Standing | None:
        limit, place = witness.limit, (witness.anchor, witness.position)
        if limit.rule.name != "worst-position":
            return None
        self._outcome.tried.add(step)
        if (kl := self._swept.get((step, *place))) is None:
            kl = self._probe.revisit(step, witness).kl
        return None if limit.admits(kl) else Standing(*place, kl, kl, limit)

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
        queue = self._queue[np.isin(self._queue, anchors)]
        for scores in self._refuters.glance(step, queue) if len(queue) and tallies else ():
            # They go to the back: any that pass this step are unlikely to refute a smaller one.
            self._queue = self._queue[np.argsort(np.isin(self._queue, scores.anchors), kind="stable")]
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
