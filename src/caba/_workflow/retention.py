"""The retention key: one decision about a loaded update. It writes nothing."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from caba._errors import InputError
from caba._models.update import Identity, Update
from caba._progress import Progress
from caba._retention.allowance import Rounding
from caba._retention.contracts import WorstPosition
from caba._retention.grid import FINEST_GRID, grid_steps
from caba._retention.joint import Joint, Part
from caba._retention.probe import DriftProbe
from caba._retention.scores import Indices, Peak, Scores
from caba._retention.seam import Policy
from caba._retention.search import Outcome, measure, search
from caba._workflow.findings import Drift, check_temperature, describe


@dataclass(frozen=True)
class Terms:
    """What the user asked of the gate.

    Raises:
        InputError: A value is out of range.
    """

    budget: float
    grid: float
    min_step: float
    temperature: float
    allow_empty_anchors: bool
    trace: bool

    def __post_init__(self) -> None:
        if not 0 <= self.budget < math.inf:
            raise InputError(
                f"The budget is {self.budget}; give a finite number of nats from 0, such as 0.05."
            )
        check_temperature(self.temperature)
        grid_steps(grid=self.grid, min_step=self.min_step)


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
        scores: Every anchor at the step kept or, if none was, at step 1.
        drift: Their summary.
        policy: What ships, if anything does.
        unchanged: Steps that were passed over because they change no weight.
        refuted_by: For each witness that is measured from a reference, the reference's name.
    """

    outcome: Outcome
    scores: Scores
    drift: Drift
    policy: Policy | None
    unchanged: list[float]
    allowance: float
    references: list[ReferenceDrift]
    refuted_by: dict[float, str]


def decide(
    update: Update, terms: Terms, progress: Progress, references: Sequence[Reference] = ()
) -> Decision:
    """Find the largest step that fits the budget, and each reference's too.

    Raises:
        InputError: A reference cannot be loaded or compared.
    """
    start, decision = time.perf_counter(), None
    while decision is None:
        decision = _Attempt(update, terms, progress, [r for r in references if len(r.anchors)]).decide()
    return replace(decision, drift=replace(decision.drift, seconds=time.perf_counter() - start))


class _Attempt:
    """One search. It is void if a shortcut then fails its check, and the next is made without shortcuts."""

    def __init__(self, update: Update, terms: Terms, progress: Progress, references: list[Reference]) -> None:
        self._update, self._terms, self._references = update, terms, references
        self._unchanged: list[float] = []
        update.arithmetic.prepare(progress)
        path = update.path
        self._probe = DriftProbe(
            path.current, path.at, update.layout, temperature=terms.temperature, progress=progress
        )
        self._contract = self._within(terms.budget, update.arithmetic.rounding)
        self._comparators = [update.reference(r.model, np.unique(r.anchors), progress) for r in references]
        # A reference that is the current model, with a looser budget, can refute nothing more.
        self._binding = [
            n
            for n, comparator in enumerate(self._comparators)
            if comparator.predictor is not path.current or references[n].budget < terms.budget
        ]

    def decide(self) -> Decision | None:
        update, probe, count = self._update, self._probe, len(self._update.anchors)
        grid = grid_steps(grid=self._terms.grid, min_step=self._terms.min_step)
        curve = {s: peak for s in grid if self._terms.trace for peak in measure(s, probe, count).peaks(1)}
        outcome, refuted_by, (scores, *others) = self._search(filter(self._moves, grid))
        outcome.curve = curve
        drift = describe(scores, outcome.step or 1.0, probe, update)
        if drift is None:
            return None
        if not outcome.step and 1.0 in outcome.witnesses and 1.0 not in refuted_by:
            outcome.witnesses[1.0] = scores.peaks(1)[0]
        measured = dict(zip(self._binding, others, strict=True))
        return Decision(
            outcome,
            scores,
            drift,
            probe.policy(outcome.step) if outcome.step else None,
            self._unchanged,
            self._contract.allowance,
            [self._reference_drift(n, measured.get(n, scores)) for n in range(len(self._references))],
            refuted_by,
        )

    def _search(self, steps: Iterable[float]) -> tuple[Outcome, dict[float, str], list[Scores]]:
        # A rejection has made no full pass yet, so it can afford to show the whole candidate.
        count = len(self._update.anchors)
        if not self._binding:
            outcome = search(steps, self._probe, self._contract, count)
            return outcome, {}, [outcome.scores or measure(1.0, self._probe, count)]
        joint = Joint([Part(self._probe, self._contract, np.arange(count)), *map(self._part, self._binding)])
        outcome, refuted_by = search(steps, joint, joint, joint.count), {}
        for step, witness in outcome.witnesses.items():
            part, outcome.witnesses[step] = joint.locate(witness)
            if part:
                refuted_by[step] = self._references[self._binding[part - 1]].name
        scores = joint.apart(outcome.scores or measure(1.0, joint, joint.count))
        outcome.scores = outcome.scores and scores[0]
        return outcome, refuted_by, scores

    def _moves(self, step: float) -> bool:
        if self._probe.policy(step) is None:
            self._unchanged.append(step)
            return False
        return True

    def _within(self, budget: float, rounding: Rounding) -> WorstPosition:
        return WorstPosition(budget, rounding.allowance(budget=budget, temperature=self._terms.temperature))

    def _part(self, n: int) -> Part:
        reference, comparator = self._references[n], self._comparators[n]
        contract = self._within(reference.budget, comparator.rounding)
        return Part(self._probe.against(comparator.predictor), contract, np.unique(reference.anchors))

    def _reference_drift(self, n: int, scores: Scores) -> ReferenceDrift:
        reference, comparator = self._references[n], self._comparators[n]
        own = scores.select(np.isin(scores.anchors, reference.anchors))
        (peak,) = own.peaks(1)
        return ReferenceDrift(
            reference.name,
            reference.budget,
            self._within(reference.budget, comparator.rounding).allowance,
            peak.kl,
            self._update.anchors.id(peak.anchor),
            len(own.anchors),
            comparator.identity,
        )


def reason(decision: Decision, update: Update, terms: Terms) -> str:
    """A one-off gate's verdict in plain words, and what to do next."""
    step, witnesses, worst = decision.outcome.step, decision.outcome.witnesses, decision.drift.worst_kl
    if step and not len(update.anchors):
        return "There are no anchors, so the update passes unchecked. Set some aside before the next one."
    fits = f"its worst KL is {worst:.3g} nats, within the budget of {terms.budget:g}"
    if step == 1:
        return f"The whole update may ship: {fits}. Next, check with caba compare that it helps."
    if step:
        return (
            f"Step {step:g} may ship, {100 * step:g}% of the update: {fits}. "
            "Next, check with caba compare that this much still helps."
        )
    if not witnesses:
        return "The candidate changes no weight of the current model. Check that you gave two different ones."
    smallest = min(witnesses)
    witness, anchor = witnesses[smallest], update.anchors.id(witnesses[smallest].anchor)
    moved = "gives NaN on" if math.isnan(witness.kl) else f"drifts {witness.kl:.3g} nats on"
    close = ", which leaves no room for rounding error" if witness.kl <= terms.budget else ""
    return (
        f"No step fits the budget of {terms.budget:g}: even {smallest:g} {moved} anchor {anchor}{close}. "
        + _way_forward(smallest, witness, decision, terms)
    )


def _way_forward(smallest: float, witness: Peak, decision: Decision, terms: Terms) -> str:
    retrain = "train a candidate that drifts less, with a lower learning rate or with old examples mixed in."
    # KL grows with the square of a small step. The witness need not be the worst anchor, so aim low.
    guess = 0.7 * smallest * math.sqrt(terms.budget / (witness.kl + decision.allowance))
    if terms.min_step > terms.grid:
        return f"Lower --min-step, or {retrain}"
    if guess >= FINEST_GRID and not decision.unchanged:
        return f"Try --grid {10 ** math.floor(math.log10(guess)):g} to keep a sliver of it, or {retrain}"
    return retrain.capitalize()
