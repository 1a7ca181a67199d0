"""The retention key: one decision about a loaded update. It writes nothing."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from caba._models.update import Identity, Update
from caba._progress import Progress
from caba._retention.contracts import Standing, standings, tightest
from caba._retention.joint import Joint
from caba._retention.rules import Rule
from caba._retention.scores import Indices, Peak, Scores
from caba._retention.seam import Glancing, Policy, Sweeping
from caba._retention.search import Outcome, Probe, Refuters, Search, measure
from caba._workflow.findings import Drift, describe
from caba._workflow.shards import probe_for
from caba._workflow.terms import Judge
from caba._workflow.terms import Terms as Terms


@dataclass(frozen=True)
class Reference:
    """An older model, from which drift on some of the anchors is bounded too."""

    name: str
    model: Any
    anchors: Indices
    budget: float


@dataclass(frozen=True)
class ReferenceDrift:
    """Drift from a reference, at the step that the decision shows."""

    name: str
    budget: float
    allowance: float
    worst_kl: float
    worst_anchor: str | None
    anchors: int
    identity: Identity


@dataclass(frozen=True)
class Decision:
    """The gate's answer and its evidence.

    Attributes:
        rule: The contract, with its divergence named.
        scores: Every anchor at the step kept or, if none was, at step 1.
        drift: Their summary.
        standings: Each limit's figure there.
        policy: What ships, if anything does.
        unchanged: Steps that were passed over because they change no weight.
        curve: If traced, each step's worst position, with the figure that is tightest there.
        searches: How many were made, counting void ones.
    """

    rule: Rule
    outcome: Outcome
    scores: Scores
    drift: Drift
    standings: list[Standing]
    policy: Policy | None
    unchanged: list[float]
    allowance: float
    references: list[ReferenceDrift]
    curve: dict[float, Standing]
    searches: int = 1

    @property
    def from_current(self) -> list[Standing]:
        """The standings that are measured from the current model."""
        return [each for each in self.standings if each.limit.reference is None]


def decide(
    update: Update, terms: Terms, progress: Progress, references: Sequence[Reference] = ()
) -> Decision:
    """Find the largest step that fits the budget, and each reference's too.

    Raises:
        InputError: The terms do not suit the update, or a reference cannot be loaded or compared.
    """
    start, decision, judge = time.perf_counter(), None, Judge(terms, update)
    searches = 0
    while decision is None:
        searches += 1
        decision = _Attempt(
            update, terms, judge, progress, [r for r in references if len(r.anchors)]
        ).decide()
    drift = replace(decision.drift, seconds=time.perf_counter() - start)
    return replace(decision, drift=drift, searches=searches)


class _Attempt:
    """One search. It is void if a shortcut then fails its check, and the next is made without shortcuts."""

    def __init__(
        self, update: Update, terms: Terms, judge: Judge, progress: Progress, references: list[Reference]
    ) -> None:
        self._update, self._terms, self._judge, self._references = update, terms, judge, references
        self._unchanged: list[float] = []
        update.arithmetic.prepare(progress)
        path, rounding, self._count = update.path, update.arithmetic.rounding, len(update.anchors)
        self._probe = probe_for(update, judge.meter(rounding), progress)
        self._comparators = [update.reference(r.model, np.unique(r.anchors), progress) for r in references]
        parts: list[tuple[Probe, Indices]] = [(self._probe, np.arange(self._count))]
        places = []
        for reference, comparator in zip(references, self._comparators, strict=True):
            # A reference that is the current model is judged on the scores that there are already.
            places.append(0 if comparator.predictor is path.current else len(parts))
            if places[-1]:
                probe = self._probe.against(comparator.predictor, judge.meter(comparator.rounding))
                parts.append((probe, np.unique(reference.anchors)))
        self._joint = joint = Joint(parts)
        self._items: Probe = joint if len(parts) > 1 else self._probe
        self._members = [
            (joint.part == place) & np.isin(joint.anchor, reference.anchors)
            for place, reference in zip(places, references, strict=True)
        ]
        self._own_limits = judge.limits(rounding, joint.anchor, joint.part == 0 if len(parts) > 1 else None)
        self._limits = [*self._own_limits]
        for reference, comparator, own in zip(references, self._comparators, self._members, strict=True):
            self._limits += judge.limits(
                comparator.rounding, joint.anchor, own, (reference.name, reference.budget)
            )

    def decide(self) -> Decision | None:
        update, terms, probe, items = self._update, self._terms, self._probe, len(self._joint.anchor)
        steps = update.steps.offered(grid=terms.grid, min_step=terms.min_step)
        curve = {step: self._traced(step) for step in steps if terms.trace and self._count}
        search = Search(self._items, self._limits, items, self._refuters())
        outcome = search.down(steps, self._moves)
        if terms.continuous:
            outcome = search.refine(min_step=terms.min_step, moves=lambda step: bool(probe.policy(step)))
        # A rejection has made no full pass yet, so it can afford to show the whole candidate.
        whole = outcome.scores or measure(1.0, self._items, items)
        scores = whole if items == self._count else whole.select(self._joint.part == 0)
        found = [self._by_anchor(each) for each in standings(self._limits, whole)]
        own = found[: len(self._own_limits)]
        drift = describe(scores, outcome.step or 1.0, probe, update, self._judge.rule, own)
        if drift is None:
            return None
        outcome.witnesses = {step: self._by_anchor(each) for step, each in outcome.witnesses.items()}
        if not outcome.step and 1.0 in outcome.witnesses and not (worst := tightest(own)).fits:
            outcome.witnesses[1.0] = worst
        outcome.scores = outcome.scores and scores
        return Decision(
            self._judge.rule,
            outcome,
            scores,
            drift,
            found,
            probe.policy(outcome.step) if outcome.step else None,
            [step for step in self._unchanged if step > outcome.step],
            self._judge.allowance(terms.budget, update.arithmetic.rounding),
            [self._reference_drift(n, whole) for n in range(len(self._references))],
            curve,
        )

    def _refuters(self) -> Refuters:
        """They measure from the current model, whose items are the first."""
        path, probe = self._update.path, self._probe

        def sweep(steps: Sequence[float], peak: Peak) -> dict[float, float]:
            return (
                probe.sweep(path, steps, peak)
                if isinstance(path, Sweeping) and peak.anchor < self._count
                else {}
            )

        glanced = path.current.cheapest_first().tolist() if isinstance(path.current, Glancing) else []
        return Refuters(probe.glance, glanced, sweep)

    def _traced(self, step: float) -> Standing:
        scores = measure(step, self._probe, self._count)
        (peak,), figure = scores.peaks(1), tightest(standings(self._own_limits, scores))
        return replace(figure, anchor=peak.anchor, position=peak.position, kl=peak.kl)

    def _by_anchor(self, standing: Standing) -> Standing:
        item = standing.anchor
        return standing if item < self._count else replace(standing, anchor=int(self._joint.anchor[item]))

    def _moves(self, step: float) -> bool:
        if self._probe.policy(step) is None:
            self._unchanged.append(step)
            return False
        return True

    def _reference_drift(self, n: int, whole: Scores) -> ReferenceDrift:
        reference, comparator = self._references[n], self._comparators[n]
        own = whole.select(self._members[n])
        (peak,) = own.peaks(1)
        return ReferenceDrift(
            reference.name,
            reference.budget,
            self._judge.allowance(reference.budget, comparator.rounding),
            peak.kl,
            self._update.anchors.id(int(self._joint.anchor[peak.anchor])),
            len(own.anchors),
            comparator.identity,
        )
