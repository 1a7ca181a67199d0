"""How far below the budget a computed divergence must lie, so that rounding cannot cause an accept."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal, Protocol

_FLOAT64_ROUNDING = 2.0**-53
# Evaluating KL from float32 logits rounds each shifted logit and exponential once.
_FLOAT32_EVALUATION = 2e-6


class Rounding(Protocol):
    """What is known of a measurement's numerical error."""

    @property
    def precision(self) -> Literal["float32", "float64"]: ...

    @property
    def proved(self) -> bool: ...

    def allowance(self, *, budget: float, temperature: float) -> float:
        """The most, in nats, by which a computed divergence within `budget` understates the true one."""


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
        noise: The KL between two float32 evaluations of one model, at temperature 1.
    """

    noise: float
    precision: ClassVar[Literal["float32"]] = "float32"
    proved = False

    def allowance(self, *, budget: float, temperature: float) -> float:
        noise = self.noise / min(temperature, 1.0) ** 2
        return 2 * math.sqrt(budget * noise) + noise + _FLOAT32_EVALUATION * (1 + budget)
