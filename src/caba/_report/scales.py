"""Axes. Places are percentages of the plot, so that a chart stretches and its text does not."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

_MOST_DECADES = 6


@dataclass(frozen=True)
class Linear:
    """An even axis that starts and ends on a tick."""

    low: float
    high: float
    spacing: float

    @classmethod
    def over(cls, values: Iterable[float], ticks: int = 4) -> "Linear":
        """The axis that holds zero and every finite value."""
        finite = [0.0, *filter(math.isfinite, values)]
        low, high = min(finite), max(finite)
        rough = max(high - low, 1e-12) / ticks if high > low else 1 / ticks
        decade = 10 ** math.floor(math.log10(rough))
        spacing = next(decade * n for n in (1, 2, 5, 10) if decade * n >= rough)
        first = math.floor(low / spacing + 1e-9)
        return cls(first * spacing, max(math.ceil(high / spacing - 1e-9), first + 1) * spacing, spacing)

    @property
    def ticks(self) -> list[float]:
        numbers = range(round(self.low / self.spacing), round(self.high / self.spacing) + 1)
        return [n * self.spacing for n in numbers]

    def __call__(self, value: float) -> float:
        return _place((value - self.low) / (self.high - self.low))


@dataclass(frozen=True)
class Logarithmic:
    """An axis of whole decades."""

    low: int
    high: int

    @classmethod
    def over(cls, values: Iterable[float], *, centre: float) -> "Logarithmic":
        """The axis that holds `centre` clear of its ends, and the values as far as they are near it."""
        middle = math.log10(centre) if centre > 0 else -3.0
        near = (math.log10(value) for value in values if 0 < value < math.inf)
        powers = [middle - 0.3, middle + 0.3, *(p for p in near if abs(p - middle) < _MOST_DECADES)]
        return cls(math.floor(min(powers)), math.ceil(max(powers) + 0.15))

    @property
    def ticks(self) -> list[float]:
        return [10.0**power for power in range(self.low, self.high + 1, 1 + (self.high - self.low) // 8)]

    def __call__(self, value: float) -> float:
        return 0.0 if value <= 0 else _place((math.log10(value) - self.low) / (self.high - self.low))


def _place(share: float) -> float:
    """What lies off the axis goes to its end. NaN is worse than any number."""
    return 100.0 if math.isnan(share) else round(100 * min(max(share, 0), 1), 2)
