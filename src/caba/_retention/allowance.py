"""How far below the budget a computed divergence must lie, so that rounding cannot cause an accept."""

import math
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal, Protocol

from caba._retention.rules import Rule

_FLOAT64_ROUNDING = 2.0**-53
# Evaluating KL from logits rounds each shifted logit and exponential once.
_EVALUATION = {"float32": 2e-6, "float64": 1e-12}


class Rounding(Protocol):
    """What is known of a measurement's numerical error."""

    @property
    def precision(self) -> Literal["float32", "float64"]: ...

    @property
    def proved(self) -> bool: ...

    def allowance(self, *, budget: float, temperature: float) -> float:
        """The most by which a computed forward KL, or distance, within `budget` understates the true one.

        It must not fall as the budget grows, must be concave in it, and must hold with the two models
        swapped. The allowances of the other divergences and of the contracts are derived from it.
        """


@dataclass(frozen=True)
class AffineRounding:
    """A proved bound for an affine softmax head evaluated in float64.

    A sum of n products is off by at most n·u/(1 − n·u) times the sum of their magnitudes, in any order
    of addition. Let δ bound that error in a logit, with the softmax's own rounding counted as further
    terms. Each log-probability is then off by at most 2δ, so KL is off by at most
    4δ + (e^{2δ} − 1)·Σ p·|log p/q|, and by Pinsker's inequality that sum is at most KL + √(2·KL).

    Attributes:
        terms: Features plus classes.
        magnitude: A bound on Σ|weight·feature| + |bias| over all classes, anchors and steps.
    """

    terms: int
    magnitude: float
    precision: ClassVar[Literal["float64"]] = "float64"
    proved = True

    def allowance(self, *, budget: float, temperature: float) -> float:
        error = 4 * (self.terms + 16) * _FLOAT64_ROUNDING * (1 + self.magnitude / temperature)
        if not error < 1:
            return math.inf
        return 4 * error + math.expm1(2 * error) * (budget + math.sqrt(2 * budget))


@dataclass(frozen=True)
class MeasuredRounding:
    """An allowance from observed noise. Errors add in √KL, so noise n costs 2·√(budget·n) + n.

    Attributes:
        noise: The KL between two evaluations of one model, at temperature 1. Each has its own error, so
            it stands for the errors of both models together.
    """

    noise: float
    precision: Literal["float32", "float64"] = "float32"
    proved = False

    def allowance(self, *, budget: float, temperature: float) -> float:
        noise = self.noise / min(temperature, 1.0) ** 2
        return 2 * math.sqrt(budget * noise) + noise + _EVALUATION[self.precision] * (1 + budget)


@dataclass(frozen=True)
class DistanceRounding:
    """An allowance for a distance between actions: each of its two ends may be off by the noise.

    Attributes:
        noise: The Euclidean distance between two evaluations of one model.
    """

    noise: float
    precision: Literal["float32", "float64"] = "float32"
    proved = False

    def allowance(self, *, budget: float, temperature: float) -> float:  # noqa: ARG002
        return 2 * self.noise + _EVALUATION[self.precision] * (1 + budget)


def allowance_for(
    rule: Rule, rounding: Rounding, *, budget: float, temperature: float, longest: int
) -> float:
    """The allowance on a contract's figure, where no anchor has more than `longest` positions.

    The allowance a is concave, so a mean is off by at most a(budget), and a sum of n by n·a(budget/n).
    """
    kl = partial(rounding.allowance, temperature=temperature)

    def one(budget: float) -> float:
        match rule.divergence:
            case "symmetric-kl":
                return 2 * kl(budget=budget)
            case "total-variation":
                # By Pinsker's inequality, for each side against its true self.
                return 2 * math.sqrt(kl(budget=0.0) / 2)
        # Jensen–Shannon is the mean of two KLs, to a mixture that is no further off than its parts.
        return kl(budget=budget)

    match rule.name:
        case "anchor-sum":
            return longest * one(budget / longest)
        case "exact-match":
            return 0.0  # Near-ties are counted against the candidate instead.
        case "bits":
            # A proof bounds each log-probability; noise n in KL is about √(2n) in each of the two.
            return (kl(budget=0.0) if rounding.proved else 2 * math.sqrt(2 * kl(budget=0.0))) / math.log(2)
        case "free-corrections":
            # The corrected distribution carries the errors of both models.
            return 3 * one(budget)
    return one(budget)
