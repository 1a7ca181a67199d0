"""Divergences measured at one step."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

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
    """

    anchors: Indices
    counts: Indices
    kl: NDArray[np.float64]
    flipped: NDArray[np.bool_]

    @classmethod
    def join(cls, parts: Sequence["Scores"]) -> "Scores":
        """One set of scores from several, in order of anchor."""
        none = np.empty(0, np.intp)
        parts = [cls(none, none, np.empty(0), np.empty(0, bool)), *parts]
        anchors = np.concatenate([part.anchors for part in parts])
        counts = np.concatenate([part.counts for part in parts])
        by_anchor = np.argsort(anchors, kind="stable")
        by_position = np.argsort(np.repeat(anchors, counts), kind="stable")
        return cls(
            anchors[by_anchor],
            counts[by_anchor],
            np.concatenate([part.kl for part in parts])[by_position],
            np.concatenate([part.flipped for part in parts])[by_position],
        )

    def select(self, wanted: NDArray[np.bool_]) -> "Scores":
        """The scores of some of the anchors."""
        positions = np.repeat(wanted, self.counts)
        return Scores(self.anchors[wanted], self.counts[wanted], self.kl[positions], self.flipped[positions])

    @cached_property
    def _starts(self) -> Indices:
        starts: Indices = self.counts.cumsum() - self.counts
        return starts

    @cached_property
    def by_anchor(self) -> NDArray[np.float64]:
        """Each anchor's largest divergence."""
        if len(self.kl) == len(self.anchors):
            return self.kl
        with np.errstate(invalid="ignore"):
            return np.maximum.reduceat(self.kl, self._starts)

    def peaks(self, most: int) -> list[Peak]:
        """The worst anchors, worst first; of equals, the earlier."""
        severity = self.by_anchor
        rows = np.arange(len(severity))
        if len(rows) > most:
            rows = rows[~(severity < np.partition(severity, -most)[-most])]
        if len(rows) > 1:
            rows = rows[np.lexsort((-severity[rows], ~np.isnan(severity[rows])))][:most]
        return [self._peak(row) for row in rows.tolist()]

    def _peak(self, row: int) -> Peak:
        own = self.kl[self._starts[row] :][: self.counts[row]]
        position = int(own.argmax())
        return Peak(int(self.anchors[row]), position, float(own[position]))

    def digest(self) -> str:
        """SHA-256 of the divergences as little-endian float64."""
        return hashlib.sha256(self.kl.astype("<f8").tobytes()).hexdigest()
