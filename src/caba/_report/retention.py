"""The retention key, laid out: drift against step, and the worst anchors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from caba._receipts.statement import BudgetRecord, GateRecord
from caba._report.scales import Logarithmic

_MOST_MARKS = 40
_CONTEXT = 160


@dataclass(frozen=True)
class Mark:
    """The contract's figure at one step.

    Attributes:
        kind: "exact" if every anchor was measured. A "witness" is one anchor, and so a lower bound on the
            worst; a "reference" witness is measured from a pinned model, against that model's budget.
        height: Where it is drawn. A tag's figure is scaled, so that its budget lies on the same line.
    """

    step: float
    score: float
    height: float
    kind: Literal["exact", "witness", "reference"]
    fits: bool
    anchor: str | None
    reference: str | None
    tag: str | None


@dataclass(frozen=True)
class Curve:
    """Drift against step.

    Attributes:
        marks: By step; on a fine grid, an even sample of them.
        left_out: How many that sample leaves out.
        traced: Whether every step was measured in full, so that a line may join the exact marks.
        reference_budget: The references' budget, if one of them refuted a step.
    """

    marks: list[Mark]
    left_out: int
    traced: bool
    axis: Logarithmic
    reference_budget: float | None

    def of(self, kind: str) -> list[Mark]:
        return [mark for mark in self.marks if mark.kind == kind]


@dataclass(frozen=True)
class WorstAnchor:
    """An anchor's worst position. `context` and `choice` are None where they are left out or do not exist."""

    id: str
    tag: str | None
    kl: float
    share: float
    context: list[str] | None
    choice: str | None
    before: float
    after: float


def curve_of(gate: GateRecord) -> Curve:
    """Everything that the receipt knows about drift at each step, and no more."""
    budget, measured = gate.contract.budget, gate.measurement
    budgets = {(each.reference, each.tag): each for each in gate.budgets}
    lines = {None: budget} | {each.name: each.budget for each in gate.references}

    def marked(step: float, score: float, anchor: str | None, own: BudgetRecord, *, exact: bool) -> Mark:
        height = score * (lines[own.reference] / own.budget if own.budget else 1)
        kind: Any = "exact" if exact else "reference" if own.reference else "witness"
        return Mark(step, score, height, kind, own.admits(score), anchor or None, own.reference, own.tag)

    known = {
        f.step: marked(f.step, f.score, f.anchor, budgets[None, f.tag], exact=True) for f in gate.trace or ()
    }
    if nearest := gate.nearest():
        known[measured.step] = marked(
            measured.step, nearest.score, measured.worst_anchor, nearest, exact=True
        )
    marks = list(known.values()) + [
        marked(w.step, w.score, w.anchor, budgets[w.reference, w.tag], exact=False)
        for w in gate.witnesses
        if w.reference or w.step not in known
    ]
    steps = sorted({mark.step for mark in marks})
    # The steps on either side of the decision always stay.
    deciding = {measured.step, *steps[-1:], *[step for step in steps if step > gate.step][:1]}
    sample = deciding.union(steps[:: math.ceil(len(steps) / _MOST_MARKS) or 1])
    shown = sorted((mark for mark in marks if mark.step in sample), key=lambda mark: mark.step)
    refuting = {mark.reference for mark in shown}
    pinned = max((each.budget for each in gate.references if each.name in refuting), default=None)
    axis = Logarithmic.over([*(mark.height for mark in shown), pinned or 0], centre=budget)
    return Curve(shown, len(steps) - len(sample), gate.trace is not None, axis, pinned)


def worst_anchors(details: Mapping[str, Any], budget: float, *, anchor_text: bool) -> list[WorstAnchor]:
    """The worst anchors of a `Drift`, each with its KL as a share of the budget or of the worst."""
    divergences = [float(anchor["kl"]) for anchor in details["worst"]]
    full = max([budget, *filter(math.isfinite, divergences)]) or 1.0
    return [
        WorstAnchor(
            anchor["id"],
            anchor["tag"],
            kl,
            kl / full if math.isfinite(kl) else 1.0,
            _lines(anchor["context"]) if anchor["context"] is not None and anchor_text else None,
            # A likely next token gives the text away too. A class's name does not.
            anchor["choice"] if anchor["context"] is None or anchor_text else None,
            float(anchor["before"]),
            float(anchor["after"]),
        )
        for anchor, kl in zip(details["worst"], divergences, strict=True)
    ]


def _lines(context: str) -> list[str]:
    return ("…" + context[-_CONTEXT:]).split("\n")
