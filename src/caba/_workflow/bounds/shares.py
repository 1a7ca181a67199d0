"""The bounds that need no domain: the share of inputs over budget, and what the grid left out."""

import math
from dataclasses import replace

import numpy as np

from caba._models.update import Update
from caba._progress import Progress
from caba._receipts.statement import ContractRecord, GateRecord
from caba._retention.probe import DriftProbe
from caba._retention.rules import Rule
from caba._retention.search import measure
from caba._retention.share import share_bound
from caba._retention.steps import CONTINUOUS_PARTS
from caba._workflow.bounds.results import Bound, missing, upward
from caba._workflow.terms import Judge, Terms

_VACUOUS_SHARE = 0.5
_BY_ONE_ANCHOR = {"violations": "worst-position", "quantile": "worst-position", "mean": "anchor-mean"}


def not_estimated(why: str) -> Bound:
    """The share, where the anchors cannot give it."""
    return missing("share", f"Not estimated: {why}. Give --sample FILE, with unused inputs drawn at random.")


def share_from_anchors(gate: GateRecord, count: int, delta: float) -> Bound:
    """From `count` of a decision's anchors, which were independent and had not been used before."""
    over = [each.over for each in gate.budgets if each.reference is None]
    if None in over:
        return not_estimated(f"under {gate.contract.name}, no single anchor is over budget")
    if gate.anchors.eta is not None:
        return not_estimated("quantised anchors are not a sample of the inputs")
    # The anchors chose the step, so the bound must hold for every step that they could have chosen.
    offered = len(gate.contract.steps()) + CONTINUOUS_PARTS * gate.contract.continuous
    assumptions = (
        "The anchors were drawn independently from the inputs in service.",
        "Nothing that made the candidate, or chose the gate's settings, depended on them.",
    )
    return _share(
        min(count, sum(filter(None, over))), count, offered**gate.anchors.searches, delta, assumptions
    )


def share_from_sample(over: int, count: int, delta: float) -> Bound:
    """From inputs that were scored once, after the step was fixed."""
    assumptions = (
        "The sample was drawn independently from the inputs in service, and used for nothing else.",
    )
    return _share(over, count, 1, delta, assumptions)


def _share(over: int, count: int, choices: int, delta: float, assumptions: tuple[str, ...]) -> Bound:
    share = share_bound(over, count, delta=delta / choices)
    chosen = f", which chose among {choices:,} steps" * (choices > 1)
    return Bound(
        "share",
        "sampled",
        share,
        f"With {100 * (1 - delta):.10g}% confidence, at most {upward(100 * share)}% of inputs are over "
        f"budget: {over:,} of {count:,} were{chosen}. It says nothing of how far over.",
        assumptions,
        share >= _VACUOUS_SHARE,
        {"over": over, "count": count, "steps": choices, "delta": delta},
    )


def terms_for_one_input(contract: ContractRecord) -> Terms:
    """The terms by which a single input is over a contract's budget."""
    if not contract.rule.budgets_divergence:
        return Terms(temperature=contract.temperature)
    rule = Rule(_BY_ONE_ANCHOR.get(contract.name, contract.name), contract.divergence)
    return Terms(
        contract.budget, temperature=contract.temperature, rule=rule, tag_budgets=contract.tag_budgets
    )


def count_over(update: Update, terms: Terms, progress: Progress) -> int:
    """How many of an update's inputs its whole candidate puts over budget."""
    path, judge, count = update.path, Judge(terms, update), len(update.anchors)
    while True:
        update.arithmetic.prepare(progress)
        rounding = update.arithmetic.rounding
        probe = DriftProbe(
            path.current, lambda _: path.candidate, update.layout, judge.meter(rounding), progress
        )
        scores = measure(1.0, probe, count)
        if update.arithmetic.confirm(path.candidate, scores.peaks(1)[0].anchor):
            return sum(limit.over(scores) or 0 for limit in judge.limits(rounding, np.arange(count)))


def with_budget(bound: Bound, terms: Terms) -> Bound:
    """The share, saying which budget it is about."""
    if bound.value is None:
        return bound
    rule, tags = terms.rule, ", or its tag's own" * bool(terms.tag_budgets)
    meaning = f" An input is over budget if its {rule.figure} exceeds {terms.budget:g}{rule.unit}{tags}."
    return replace(bound, statement=bound.statement + meaning.replace("worst anchor's ", ""))


def grid_resolution(gate: GateRecord | None) -> Bound:
    """Proposition 1: on a monotone path, the best step is below the next one that was refuted."""
    if gate is None:
        return missing("grid", "No gate's receipt says which steps were tried.")
    if gate.step == 1:
        return Bound("grid", "proved", 0.0, "The largest step was kept, so the grid cost nothing.")
    if gate.contract.entries:
        return missing("grid", "The path is a finite list, with nothing between its entries.")
    refuted = min((w.step for w in gate.witnesses if w.reference is None), default=1.0)
    if not gate.contract.monotone:
        return missing(
            "grid", "Drift is not proved to grow with the step, so any step off the grid might fit."
        )
    lost = float(f"{refuted - gate.step:.12g}")
    return Bound(
        "grid",
        "proved",
        lost,
        f"No step above {refuted:g} fits, so a finer grid could add at most {lost:g} to step {gate.step:g}.",
        ("Rounding the weights to their storage type is left out.",),
        math.isclose(refuted, 1),
        {"step": gate.step, "refuted": refuted},
    )
