"""Divergences measured at one step."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Indices: TypeAlias = NDArray[np.intp]


@dataclass(frozen=True)
class Peak:
    """An anchor's largest divergence, and which of its scored positions has it."""

    anchor: int
    position: int
    kl: float


@dataclass(frozen=True)
class Scores:
    """Every scored position of some anchors. NaN counts as larger than any number.

    Attributes:
        anchors: The anchors' indices.
        counts: How many positions each has; at least one.
        kl: One divergence a position, anchor after anchor.
        flipped: Whether the top choice changed there.
        mended: If there are labels, 1 where the top choice became right and −1 where it became wrong.
        charged: What a contract that reads labels counts at each position.
    """

    anchors: Indices
    counts: Indices
    kl: NDArray[np.float64]
    flipped: NDArray[np.bool_]
    mended: NDArray[np.int8] | None = None
    charged: NDArray[np.float64] | None = None

    @classmethod
    def join(cls, parts: Sequence["Scores"]) -> "Scores":
        """One set of scores from several, in order of anchor."""
        if not parts:
            return cls(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0), np.empty(0, bool))
        anchors = np.concatenate([part.anchors for part in parts])
        counts = np.concatenate([part.counts for part in parts])
        by_anchor = np.argsort(anchors, kind="stable")
        by_position = np.argsort(np.repeat(anchors, counts), kind="stable")
        columns = joined([part._columns for part in parts])
        return cls(anchors[by_anchor], counts[by_anchor], *_taken(columns, by_position))

    def select(self, wanted: NDArray[np.bool_]) -> "Scores":
        """The scores of some of the anchors."""
        positions = np.repeat(wanted, self.counts)
        return Scores(self.anchors[wanted], self.counts[wanted], *_taken(self._columns, positions))

    @property
    def _columns(self) -> Sequence[Any]:
        return self.kl, self.flipped, self.mended, self.charged

    @cached_property
    def _starts(self) -> Indices:
        starts: Indices = self.counts.cumsum() - self.counts
        return starts

    def fold(self, combine: np.ufunc, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Combine values of positions into one for each anchor."""
        if len(values) == len(self.anchors):
            return values
        with np.errstate(invalid="ignore", over="ignore"):
            return np.asarray(combine.reduceat(values, self._starts))

    @cached_property
    def by_anchor(self) -> NDArray[np.float64]:
        """Each anchor's largest divergence."""
        return self.fold(np.maximum, self.kl)

    def peaks(self, most: int) -> list[Peak]:
        """The worst anchors, worst first; of equals, the earlier."""
        return [self.peak(row) for row in largest(self.by_anchor, most).tolist()]

    def peak(self, row: int) -> Peak:
        """The worst position of the anchor in that place."""
        own = self.kl[self._starts[row] :][: self.counts[row]]
        position = int(own.argmax())
        return Peak(int(self.anchors[row]), position, float(own[position]))

    def digest(self) -> str:
        """SHA-256 of the divergences as little-endian float64."""
        return hashlib.sha256(self.kl.astype("<f8").tobytes()).hexdigest()


def largest(values: NDArray[np.float64], most: int) -> Indices:
    """Where the largest values are: NaN first, then downward; of equals, the earlier."""
    rows = np.arange(len(values))
    if len(rows) > most:
        rows = rows[~(values < np.partition(values, -most)[-most])]
    return rows[np.lexsort((-values[rows], ~np.isnan(values[rows])))][:most] if len(rows) > 1 else rows


def joined(parts: Sequence[Sequence[Any]]) -> Sequence[Any]:
    """Each column of several chunks, end to end. A column may be None throughout."""
    if len(parts) == 1:
        return parts[0]
    return [None if column[0] is None else np.concatenate(column) for column in zip(*parts, strict=True)]


def _taken(columns: Sequence[Any], positions: NDArray[Any]) -> list[Any]:
    return [None if column is None else column[positions] for column in columns]
