"""A gate's verdict in plain words."""

import math

from caba._models.update import Update
from caba._retention.contracts import Standing, tightest
from caba._retention.grid import FINEST_GRID
from caba._retention.rules import for_tag
from caba._retention.steps import Steps
from caba._workflow.retention import Decision
from caba._workflow.terms import Terms


def reason(decision: Decision, update: Update, terms: Terms) -> str:
    """A one-off gate's verdict, and what to do next."""
    step, witnesses, steps = decision.outcome.step, decision.outcome.witnesses, update.steps
    if step and not len(update.anchors):
        return "There are no anchors, so the update passes unchecked. Set some aside before the next one."
    if step:
        name, meaning = kept(step, steps)
        helps = "this much still helps" if step < 1 and not steps.entries else "it helps"
        return (
            f"{name} may ship{meaning and ', ' + meaning}: {within(decision)}."
            f"{caveat(decision, update, terms)} Next, check with caba compare that {helps}."
        )
    if not witnesses:
        return "The candidate changes no weight of the current model. Check that you gave two different ones."
    smallest = min(witnesses)
    witness = witnesses[smallest]
    found = refusal(smallest, witness, steps, f"anchor {update.anchors.id(witness.anchor)}")
    return f"{found} {steps.advice() or _way_forward(smallest, witness, decision, terms, steps)}"


def kept(step: float, steps: Steps) -> tuple[str, str]:
    """A step's name, to open a sentence, and what it stands for, if that needs saying."""
    meaning = steps.phrase(step) if steps.phrase else ""
    if len(steps.entries) > 1:
        return (
            f"Entry {steps.entry(step)!r}",
            meaning or f"choice {steps.index(step) + 1} of {len(steps.entries)}",
        )
    if step == 1 and not meaning:
        return "The whole update", ""
    return f"Step {step:g}", meaning or f"{100 * step:g}% of the update"


def within(decision: Decision) -> str:
    """The figure that is nearest to its budget, after an accept."""
    nearest, rule = tightest(decision.from_current), decision.rule
    return (
        f"its {rule.figure} is {nearest.score:.3g}{rule.budget_unit}, within the budget of "
        f"{nearest.limit.budget:g}{for_tag(nearest.limit.tag)}"
    )


def caveat(decision: Decision, update: Update, terms: Terms) -> str:
    """What the path says against an accept, after a space; or nothing."""
    step, said = decision.outcome.step, update.steps.caveat
    sentence = said(step, terms.budget) if said and step else None
    return f" {sentence}" if sentence else ""


def refusal(smallest: float, witness: Standing, steps: Steps, anchor: str) -> str:
    """Why even the least step fails."""
    limit, rule = witness.limit, witness.limit.rule
    if math.isnan(witness.score):
        found = f"gives NaN on {anchor}"
    elif rule.name == "worst-position":
        found = f"drifts {witness.kl:.3g}{rule.unit} on {anchor}"
    else:
        found = f"takes the {rule.figure} to at least {witness.score:.3g}{rule.budget_unit}; see {anchor}"
    close = ", which leaves no room for rounding error" if witness.score <= limit.budget else ""
    budget = f"the budget of {limit.budget:g}{for_tag(limit.tag)}"
    if len(steps.entries) == 1:
        return f"The candidate does not fit {budget}: it {found}{close}."
    if steps.entries:
        return f"No entry fits {budget}: the last, {steps.entry(smallest)!r}, {found}{close}."
    return f"No step fits {budget}: even {smallest:g} {found}{close}."


def _way_forward(smallest: float, witness: Standing, decision: Decision, terms: Terms, steps: Steps) -> str:
    retrain = "make a candidate that drifts less: with caba repair, or by training with old inputs mixed in."
    if steps.entries:
        return "Offer a smaller change."
    if terms.min_step > (0 if terms.continuous else terms.grid):
        return f"Lower --min-step, or {retrain}"
    # KL grows with the square of a small step. The witness need not be the worst anchor, so aim low.
    room = witness.limit.budget / (witness.score + witness.limit.allowance)
    guess = 0.7 * smallest * (math.sqrt(room) if decision.rule.budget_unit == " nats" else room)
    if guess >= FINEST_GRID and not (decision.unchanged or steps.phrase):
        return f"Try --grid {10 ** math.floor(math.log10(guess)):g} to keep a sliver of it, or {retrain}"
    return retrain.capitalize()
