"""The contracts and divergences by name, and the words for each. Help imports this, so it needs no NumPy."""

import math
from dataclasses import dataclass
from fractions import Fraction
from numbers import Integral, Real

from caba._errors import InputError

# Each contract holds one figure within the budget.
CONTRACTS = {
    "worst-position": "worst {label}",
    "anchor-mean": "worst anchor's mean {label}",
    "anchor-sum": "worst anchor's total {label}",
    "violations": "worst {label} outside {anchors}",
    "quantile": "{percent:g}% quantile of {label}",
    "mean": "mean {label} over anchors",
    "exact-match": "drop in exact match",
    "bits": "rise in log loss",
    "free-corrections": "worst {label} beyond corrections",
}
# The label and the unit.
DIVERGENCES = {
    "forward-kl": ("KL", " nats"),
    "reverse-kl": ("reverse KL", " nats"),
    "symmetric-kl": ("symmetric KL", " nats"),
    "jensen-shannon": ("JS divergence", " nats"),
    "total-variation": ("total variation", ""),
    "euclidean": ("distance", ""),
    "chebyshev": ("largest difference", ""),
}
_CEILINGS: dict[str | None, float] = {"jensen-shannon": math.log(2), "total-variation": 1.0}
_OWN_UNITS = {"exact-match": "", "bits": " bits"}


def for_tag(tag: str | None) -> str:
    """What follows "the budget" in a sentence."""
    return "" if tag is None else f" for the tag {tag!r}"


@dataclass(frozen=True)
class Rule:
    """A contract and its divergence.

    Attributes:
        divergence: None stands for the usual one of the models' outputs.
        violations: How many anchors may be over budget, under the contract of that name.
        quantile: The share of anchors that must be within it, likewise.

    Raises:
        InputError: A name is unknown, or a number is out of range or belongs to another contract.
    """

    name: str = "worst-position"
    divergence: str | None = None
    violations: int | None = None
    quantile: float | None = None

    @classmethod
    def of(
        cls, contract: str | None, divergence: str | None, violations: int | None, quantile: float | None
    ) -> "Rule":
        """The rule that settings ask for. A number of violations or a quantile names its contract."""
        implied = "violations" if violations is not None else "quantile" if quantile is not None else cls.name
        return cls(contract or implied, divergence, violations, quantile)

    def __post_init__(self) -> None:
        if self.name not in CONTRACTS:
            raise InputError(f"No contract is named {self.name!r}. Choose from: {', '.join(CONTRACTS)}.")
        if self.divergence is not None and self.divergence not in DIVERGENCES:
            raise InputError(
                f"No divergence is named {self.divergence!r}. Choose from: {', '.join(DIVERGENCES)}."
            )
        for name, value, example in (("violations", self.violations, 3), ("quantile", self.quantile, 0.99)):
            if value is None and self.name == name:
                raise InputError(f"The contract {name!r} needs its number: set {name}, to {example} say.")
            if value is not None and self.name != name:
                raise InputError(f"{name} is set, but the contract is {self.name!r}. Drop one of the two.")
        if self.violations is not None and not (
            isinstance(self.violations, Integral) and self.violations >= 0
        ):
            raise InputError(f"violations is {self.violations!r}; give a whole number of anchors from 0.")
        if self.quantile is not None and not (isinstance(self.quantile, Real) and 1e-6 <= self.quantile <= 1):
            raise InputError(f"The quantile is {self.quantile!r}; give a share up to 1, such as 0.99.")

    @property
    def averages(self) -> bool:
        """Whether the figure is a mean over anchors, and not one anchor's."""
        return self.name in {"mean", "exact-match", "bits"}

    @property
    def reads_labels(self) -> bool:
        return self.name in {"exact-match", "bits", "free-corrections"}

    @property
    def budgets_divergence(self) -> bool:
        """Whether the budget is in the divergence's units."""
        return self.name not in _OWN_UNITS

    @property
    def ceiling(self) -> float:
        """The most that the figure can be."""
        if self.name in {"anchor-sum", "bits"}:
            return math.inf
        return 1.0 if self.name == "exact-match" else _CEILINGS.get(self.divergence, math.inf)

    def spared(self, count: int) -> int:
        """How many of `count` anchors may be over budget."""
        if self.quantile is None:
            return int(self.violations or 0)
        return count - math.ceil(Fraction(float(self.quantile)).limit_denominator(10**9) * count)

    @property
    def label(self) -> str:
        """The divergence's short name."""
        return DIVERGENCES[self.divergence or "forward-kl"][0]

    @property
    def figure(self) -> str:
        """What the budget bounds, in words."""
        anchors = f"{self.violations or 0:,} anchor" + "s" * (self.violations != 1)
        return CONTRACTS[self.name].format(
            label=self.label, anchors=anchors, percent=100 * (self.quantile or 0)
        )

    @property
    def heading(self) -> str:
        """The same, to open a line."""
        return self.figure[0].upper() + self.figure[1:]

    @property
    def concession(self) -> str | None:
        """What the contract gives up, beside the default one."""
        if self.name in {"worst-position", "anchor-sum"}:
            return None
        return (
            f"Its contract, {self.name}, bounds only the {self.figure}. One position may drift much further."
        )

    @property
    def unit(self) -> str:
        """What follows a divergence's value: a space and its unit, or nothing."""
        return DIVERGENCES[self.divergence or "forward-kl"][1]

    @property
    def budget_unit(self) -> str:
        """What follows the budget and the figure."""
        return _OWN_UNITS.get(self.name, self.unit)
