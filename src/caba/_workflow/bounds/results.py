"""Bounds, each with what it rests on."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Bound:
    """One claim about inputs other than the anchors.

    Attributes:
        name: "share", "anchor-free", "coverage", "anchors-needed", "grid", "horizon" or "history".
        basis: "proved": it follows from its assumptions. "sampled": it does with confidence 1 − δ. A
            "diagnostic" puts observed values in place of bounds, and guarantees nothing. "none": there is no
            figure, and the statement says what would give one.
        value: The figure, or None.
        statement: The claim in plain words.
        assumptions: What must be true for it to hold, which caba cannot check.
        vacuous: It is too loose to rule anything out.
        facts: The quantities behind it.
    """

    name: str
    basis: Literal["proved", "sampled", "diagnostic", "none"]
    value: float | None
    statement: str
    assumptions: tuple[str, ...] = ()
    vacuous: bool = False
    facts: dict[str, float] = field(default_factory=dict)


def missing(name: str, why: str) -> Bound:
    """A bound that cannot be given."""
    return Bound(name, "none", None, why)


@dataclass(frozen=True)
class Bounds:
    """What holds beyond the anchors. `bounds["share"]` gives one by name.

    Attributes:
        bounds: Every bound, including those that could not be given.
        share: The most of the inputs that are over budget, with confidence 1 − δ; None if not estimated.
        uniform_kl: The tightest proved bound on forward KL at every input, in nats; None if there is none.
    """

    bounds: tuple[Bound, ...]

    def __getitem__(self, name: str) -> Bound:
        return {bound.name: bound for bound in self.bounds}[name]

    @property
    def share(self) -> float | None:
        return self["share"].value

    @property
    def uniform_kl(self) -> float | None:
        best = tightest_proved(self["anchor-free"], self["coverage"])
        return best.value if best else None


def tightest_proved(*bounds: Bound) -> Bound | None:
    """The least of those that are proved."""
    proved = [bound for bound in bounds if bound.basis == "proved"]
    return min(proved, key=lambda bound: bound.value or 0, default=None)


def upward(value: float) -> str:
    """Three digits, never less than the value."""
    from decimal import ROUND_CEILING, Context

    return f"{float(Context(3, ROUND_CEILING).create_decimal(repr(float(value)))):.3g}"
