"""A store's history, laid out: each entry, drift from the references and the error spent."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from caba._admission.account import ErrorAccount
from caba._receipts import entries as form
from caba._report.scales import Linear
from caba._store.replay import apply
from caba._store.state import State
from caba._store.summary import summary

MOST_ROWS = 200
_MOST_POINTS = 60


@dataclass(frozen=True)
class Row:
    """An entry, and how things stood after it.

    Attributes:
        outcome: Its verdict, or else its kind.
        drift: The worst KL from any pinned reference of the model that it shipped or staged.
        budget: The reference budget.
        spent: The part of δ that attempts so far have used up for good.
    """

    entry: form.Entry
    outcome: str
    serving: int
    drift: float | None
    budget: float
    attempts: int
    spent: float
    delta: float

    @property
    def summary(self) -> str:
        return summary(self.entry)


@dataclass(frozen=True)
class Point:
    """A bar of a history chart. It has no value where nothing was measured."""

    label: str
    value: float | None
    limit: float
    note: str


@dataclass(frozen=True)
class Series:
    """The latest points of a history chart."""

    points: list[Point]
    total: int
    axis: Linear

    @classmethod
    def of(cls, points: Sequence[Point]) -> "Series":
        shown = list(points[-_MOST_POINTS:])
        return cls(shown, len(points), Linear.over(v for p in shown for v in (p.value or 0, 1.1 * p.limit)))

    @property
    def label_every(self) -> int:
        return math.ceil(len(self.points) / 7)


@dataclass(frozen=True)
class History:
    """What the entries add up to.

    Attributes:
        rows: The latest entries, newest first.
        drift: A point for each version after the first.
        spent: A point for each attempt.
    """

    rows: list[Row]
    total: int
    state: State
    drift: Series
    spent: Series


def history_of(entries: Sequence[form.Entry]) -> History:
    """Replay a whole history, from its first entry."""
    state = apply(None, entries[0].change, 0)
    rows: list[Row] = []
    spent = refundable = 0.0
    for entry in entries:
        before = state.account
        state = apply(state, entry.change, entry.number) if entry.number else state
        account, delta = state.account, state.contract.utility.delta
        if account.attempts > before.attempts:
            levels = ErrorAccount(delta=delta, **dict(before)).levels(comparisons=1, protected=1)
            spent, refundable = spent + levels.accept + levels.promote, levels.accept
        elif account.unaccepted < before.unaccepted:
            spent -= refundable
        outcome = getattr(entry.change, "verdict", entry.change.kind)
        drift, budget = _reference_drift(entry.change), state.contract.retention.reference_budget
        rows.append(Row(entry, outcome, state.serving, drift, budget, account.attempts, spent, delta))
    versions = [
        Point(f"v{version.number}", row.drift, row.budget, f"entry {row.entry.number}")
        for row in rows[1:]
        if (version := row.entry.change.shipped)
    ]
    # An attempt is charged when it opens, and an acceptance gives most of that back: its last row counts.
    settled = {row.attempts: row for row in rows if row.attempts}
    attempts = [Point(str(n), row.spent, row.delta, f"attempt {n}") for n, row in settled.items()]
    return History(rows[: -MOST_ROWS - 1 : -1], len(rows), state, Series.of(versions), Series.of(attempts))


def _reference_drift(change: form.Change) -> float | None:
    if not isinstance(change, form.Proposal | form.Admission) or not change.gate.step:
        return None
    return max((b.score for b in change.gate.budgets if b.reference and b.tag is None), default=None)
