"""Greedy k-centre (Gonzalez, 1985): always add the point that is furthest from those already chosen."""

import numpy as np
from numpy.typing import NDArray

from caba._anchors.matrix import BLOCK_VALUES, blocks
from caba._retention.scores import Indices

_SHORTLIST = 512


def k_centres(points: NDArray[np.float32 | np.float64], count: int, start: Indices) -> tuple[Indices, float]:
    """Choose `count` of the rows, beginning with `start` or else the row nearest the mean.

    Returns them, and the largest Euclidean distance from any row to its centre. That radius is at most twice
    the least possible with the same start.
    """
    cover = _Cover(points)
    chosen = start.tolist() or [int(cover.norms.argmin())]
    cover.add(np.array(chosen))
    while len(chosen) < count:
        batch = cover.furthest(count - len(chosen))
        cover.add(batch)
        chosen += batch.tolist()
    return np.array(chosen, np.intp), cover.radius()


class _Cover:
    """Each point's nearest centre, and its squared distance from it."""

    def __init__(self, points: NDArray[np.float32 | np.float64]) -> None:
        self.points = points
        # Distances come from inner products, which lose their digits far from the origin.
        self.mean = points.mean(axis=0, dtype=np.float64)
        self.norms = np.concatenate([np.square(block - self.mean).sum(axis=1) for _, block in blocks(points)])
        self.gaps, self.nearest = np.full(len(points), np.inf), np.zeros(len(points), np.intp)

    def _squared(
        self, rows: Indices | slice, centres: Indices, centred: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        products = (self.points[rows] - self.mean) @ centred.T
        return np.asarray(np.maximum(self.norms[rows, None] - 2 * products + self.norms[centres], 0))

    def add(self, centres: Indices) -> None:
        centred = self.points[centres] - self.mean
        height = max(1, BLOCK_VALUES // max(centred.shape))
        for first in range(0, len(self.points), height):
            rows = slice(first, first + height)
            squared = self._squared(rows, centres, centred)
            least = squared.min(axis=1)
            nearer = least < self.gaps[rows]
            self.gaps[rows][nearer] = least[nearer]
            self.nearest[rows][nearer] = centres[squared.argmin(axis=1)[nearer]]
        self.gaps[centres], self.nearest[centres] = -1, centres

    def furthest(self, most: int) -> Indices:
        """The next greedy choices, as far as a shortlist decides them, so that one pass serves many."""
        order = np.argsort(-self.gaps, kind="stable")
        listed = order[:_SHORTLIST]
        floor = max(self.gaps[order[_SHORTLIST]], 0) if len(order) > _SHORTLIST else 0
        between, gaps = self._squared(listed, listed, self.points[listed] - self.mean), self.gaps[listed]
        batch: list[int] = []
        while len(batch) < most and gaps[best := int(gaps.argmax())] >= floor:
            batch.append(best)
            gaps = np.minimum(gaps, between[best])
            gaps[best] = -1
        return listed[batch]

    def radius(self) -> float:
        squared = (
            np.square(block.astype(np.float64) - self.points[self.nearest[first : first + len(block)]])
            for first, block in blocks(self.points)
        )
        return float(np.sqrt(max(block.sum(axis=1).max() for block in squared)))
