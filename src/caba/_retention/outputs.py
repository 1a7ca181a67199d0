"""What a row of predictions means, and how two rows are compared."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import ClassVar, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from caba._retention.divergence import Array, forward_kl, jensen_shannon, on_host, softmax, total_variation

Compared: TypeAlias = tuple[NDArray[np.float64], NDArray[np.bool_]]

_KLS = ("forward-kl", "reverse-kl", "symmetric-kl")


@dataclass(frozen=True)
class Shift:
    """The column that moved most at one position: a choice's probability, a mean, or an action."""

    choice: int
    before: float
    after: float


class Output(Protocol):
    """A kind of prediction."""

    @property
    def name(self) -> str: ...

    @property
    def divergences(self) -> tuple[str, ...]:
        """Those that it can be compared by, the usual one first."""

    def compare(self, divergence: str, before: Array, after: Array) -> Compared:
        """Each row's divergence, and whether its top choice changed. NaN stays NaN."""

    def shift(self, before: Array, after: Array) -> Shift:
        """What moved most between two single rows."""


@dataclass(frozen=True)
class Categorical:
    """Logits or log-probabilities.

    Attributes:
        factors: The sizes of independent choices whose logits lie side by side. Their KLs add up.
    """

    factors: tuple[int, ...] = ()
    name: ClassVar[str] = "categorical"

    @property
    def divergences(self) -> tuple[str, ...]:
        return _KLS if len(self.factors) > 1 else (*_KLS, "jensen-shannon", "total-variation")

    def compare(self, divergence: str, before: Array, after: Array) -> Compared:
        if len(self.factors) < 2:
            return _categorical(divergence, before, after)
        parts = [_categorical(divergence, before[:, own], after[:, own]) for own in self._columns()]
        values, flipped = zip(*parts, strict=True)
        return np.sum(values, axis=0), np.any(flipped, axis=0)

    def shift(self, before: Array, after: Array) -> Shift:
        columns = self._columns()
        return _largest(*(np.concatenate([softmax(row[own]) for own in columns]) for row in (before, after)))

    def _columns(self) -> list[slice]:
        return [slice(*ends) for ends in pairwise(accumulate(self.factors, initial=0))] or [slice(None)]


@dataclass(frozen=True)
class Gaussian:
    """Independent normal distributions: a row holds the means, then the logs of the standard deviations."""

    name: ClassVar[str] = "gaussian"
    divergences: ClassVar[tuple[str, ...]] = _KLS

    def compare(self, divergence: str, before: Array, after: Array) -> Compared:
        before, after = _float64(before), _float64(after)
        pairs = {"forward-kl": [(before, after)], "reverse-kl": [(after, before)]}
        with np.errstate(all="ignore"):
            kl = sum(
                _gaussian_kl(*pair) for pair in pairs.get(divergence, [(before, after), (after, before)])
            )
        return np.maximum(kl, 0.0), np.zeros(len(before), bool)

    def shift(self, before: Array, after: Array) -> Shift:
        return _largest(*(np.split(_float64(row), 2)[0] for row in (before, after)))


@dataclass(frozen=True)
class Actions:
    """The actions that a deterministic policy executes, after any clipping."""

    name: ClassVar[str] = "actions"
    divergences: ClassVar[tuple[str, ...]] = ("euclidean", "chebyshev")

    def compare(self, divergence: str, before: Array, after: Array) -> Compared:
        with np.errstate(all="ignore"):
            moved = _float64(after) - _float64(before)
            distance = np.linalg.norm(moved, ord=2 if divergence == "euclidean" else np.inf, axis=1)
        return distance, np.zeros(len(moved), bool)

    def shift(self, before: Array, after: Array) -> Shift:
        return _largest(_float64(before), _float64(after))


def _categorical(divergence: str, before: Array, after: Array) -> Compared:
    match divergence:
        case "forward-kl":
            return forward_kl(before, after)
        case "reverse-kl":
            return forward_kl(after, before)
        case "symmetric-kl":
            forward, flipped = forward_kl(before, after)
            return forward + forward_kl(after, before)[0], flipped
        case "jensen-shannon":
            return jensen_shannon(before, after)
    return total_variation(before, after)


def _gaussian_kl(before: NDArray[np.float64], after: NDArray[np.float64]) -> NDArray[np.float64]:
    (mean, spread), (other_mean, other_spread) = np.hsplit(before, 2), np.hsplit(after, 2)
    ratio = spread - other_spread
    terms = (np.expm1(2 * ratio) + ((mean - other_mean) * np.exp(-other_spread)) ** 2) / 2 - ratio
    return np.asarray(terms.sum(axis=1))


def _float64(values: Array) -> NDArray[np.float64]:
    return on_host(values).astype(np.float64, copy=False)


def _largest(before: NDArray[np.float64], after: NDArray[np.float64]) -> Shift:
    with np.errstate(invalid="ignore"):
        column = int(np.abs(after - before).argmax())
    return Shift(column, float(before[column]), float(after[column]))
