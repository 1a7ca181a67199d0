"""The retention key: one decision about a loaded update. It writes nothing."""

import math
import time
from dataclasses import dataclass, replace


from caba._errors import InputError
from caba._models.update import Update
from caba._progress import Progress
from caba._retention.contracts import WorstPosition
from caba._retention.grid import FINEST_GRID, grid_steps
from caba._retention.probe import DriftProbe
from caba._retention.scores import Peak, Scores
from caba._retention.seam import Policy
from caba._retention.search import Outcome, measure, search, trace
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
class Decision:
    """The gate's answer and its evidence.

    Attributes:
        scores: Every anchor at the step kept or, if none was, at step 1.
        drift: Their summary.
        policy: What ships, if anything does.
        unchanged: Steps that were passed over because they change no weight.
    """

    outcome: Outcome
    scores: Scores
    drift: Drift
    policy: Policy | None
    unchanged: list[float]
    allowance: float


def decide(update: Update, terms: Terms, progress: Progress) -> Decision:
    """Find the largest step that passes."""
    start, decision = time.perf_counter(), None
    while decision is None:
        decision = _attempt(update, terms, progress)
    return replace(decision, drift=replace(decision.drift, seconds=time.perf_counter() - start))


def _attempt(update: Update, terms: Terms, progress: Progress) -> Decision | None:
    count, unchanged = len(update.anchors), []
    update.arithmetic.prepare(progress)
    allowance = update.arithmetic.rounding.allowance(budget=terms.budget, temperature=terms.temperature)
    contract = WorstPosition(terms.budget, allowance)
    probe = DriftProbe(
        update.path.current, update.path.at, update.layout, temperature=terms.temperature, progress=progress
    )

    def moves(step: float) -> bool:
        if not probe.moves(step):
            unchanged.append(step)
        return probe.moves(step)

    steps = filter(moves, grid_steps(grid=terms.grid, min_step=terms.min_step))
    outcome = (trace if terms.trace else search)(steps, probe, contract, count)
    # A rejection has made no full pass yet, so it can afford to show the whole candidate.
    shown = outcome.step or 1.0
    scores = outcome.scores or measure(shown, probe, count)
    drift = describe(scores, shown, probe, update)
    if drift is None:
        return None
    policy = probe.policy(shown) if outcome.step else None
    if not outcome.step and 1.0 in outcome.witnesses:
        outcome.witnesses[1.0] = scores.peaks(1)[0]
    return Decision(
        outcome, scores, drift, policy, [step for step in unchanged if step > outcome.step], allowance
    )


def reason(decision: Decision, update: Update, terms: Terms) -> str:
    """The verdict in plain words, and what to do next."""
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
        return (
            "The candidate changes no weight of the current model. Check that you gave two different models."
        )
    smallest = min(witnesses)
    return (
        f"No step fits the budget of {terms.budget:g}: even {smallest:g} {_refutation(witnesses[smallest], update, terms)}. "
        + _way_forward(smallest, witnesses[smallest], decision, terms)
    )


def _refutation(witness: Peak, update: Update, terms: Terms) -> str:
    anchor = update.anchors.id(witness.anchor)
    if math.isnan(witness.kl):
        return f"gives NaN on anchor {anchor}"
    moved = f"moves anchor {anchor} by {witness.kl:.3g} nats"
    return moved if witness.kl > terms.budget else f"{moved}, which leaves no room for rounding error"


def _way_forward(smallest: float, witness: Peak, decision: Decision, terms: Terms) -> str:
    retrain = "train a candidate that drifts less, with a lower learning rate or with old examples mixed in."
    # KL grows with the square of a small step.
    guess = smallest * math.sqrt(terms.budget / (witness.kl + decision.allowance))
    if terms.min_step > terms.grid:
        return f"Lower --min-step, or {retrain}"
    if guess >= FINEST_GRID and not decision.unchanged:
        return f"Try --grid {10 ** math.floor(math.log10(guess)):g} to keep a sliver of it, or {retrain}"
    return retrain.capitalize()
