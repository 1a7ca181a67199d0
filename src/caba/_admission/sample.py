"""Paired differences with their order forgotten, so that no test on them can depend on it."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Sample:
    """Differences in [−1, 1], candidate minus comparator.

    Attributes:
        values: The distinct differences, ascending.
        counts: How often each occurs. Planning uses fractions, for the sample that a law leads one to expect.
    """

    values: Floats
    counts: Floats

    @classmethod
    def of(cls, differences: Floats) -> "Sample":
        values, counts = np.unique(differences, return_counts=True)
        return cls(values, counts.astype(np.float64))

    @classmethod
    def of_outcomes(cls, *, wins: float, ties: float, losses: float) -> "Sample":
        counts = np.array([losses, ties, wins], dtype=np.float64)
        return cls(np.array([-1.0, 0.0, 1.0])[counts > 0], counts[counts > 0])

    @cached_property
    def size(self) -> float:
        return float(self.counts.sum())

    @cached_property
    def mean(self) -> float:
        return float(self.values @ self.counts) / self.size if self.size else 0.0

    @cached_property
    def deviation(self) -> float:
        """The standard deviation, with divisor n."""
        return math.sqrt((self.values - self.mean) ** 2 @ self.counts / self.size) if self.size else 0.0

    @cached_property
    def outcomes(self) -> tuple[float, float, float] | None:
        """Wins, ties and losses, if every difference is 1, 0 or −1."""
        if len(self.values) > 3:
            return None
        counts = dict(zip(self.values.tolist(), self.counts.tolist(), strict=True))
        outcomes = counts.pop(1.0, 0.0), counts.pop(0.0, 0.0), counts.pop(-1.0, 0.0)
        return None if counts else outcomes

    def __neg__(self) -> "Sample":
        return Sample(-self.values[::-1], self.counts[::-1])

    def resized(self, size: float) -> "Sample":
        """The same proportions in another number of pairs."""
        return Sample(self.values, self.counts / self.size * size)
