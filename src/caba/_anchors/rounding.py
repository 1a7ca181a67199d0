"""Finding rows of features that are anchors written with fewer digits."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caba._anchors.features import FeatureAnchors
from caba._anchors.quantised import LARGEST_CODE
from caba._retention.scores import Indices

_SHARE_OF_RANGE = 1e-4
_FEWEST_FRACTIONS = 8
_PROJECTIONS = 8


def rounded_copies(anchors: FeatureAnchors) -> Callable[[NDArray[Any]], Indices]:
    """A function from rows to the anchor that each is a copy of, or −1.

    Each feature of a copy is within a ten-thousandth of that feature's range among the anchors. Rows with few
    fractional values come that close by chance, and are never called copies.
    """
    if anchors.width < _FEWEST_FRACTIONS:
        return lambda rows: np.full(len(rows), -1)
    from scipy.spatial import KDTree

    ends = np.array([(block.min(axis=0), block.max(axis=0)) for block in anchors.stored()], np.float64)
    low, high = ends[:, 0].min(axis=0), ends[:, 1].max(axis=0)
    tolerance = _SHARE_OF_RANGE * (high - low) + 1e-6 * np.maximum(np.abs(low), np.abs(high)) + 1e-300
    if anchors.origins:
        tolerance += anchors.largest / LARGEST_CODE
    # The nearest anchor in a few random directions is the only one worth comparing in full.
    directions = np.random.default_rng(0).normal(size=(anchors.width, _PROJECTIONS))
    reach = float(np.abs(directions).sum(axis=0).max())

    def project(rows: NDArray[Any]) -> NDArray[np.float64]:
        with np.errstate(over="ignore"):
            return np.asarray(np.clip((rows - low) / tolerance, -1e9, 1e9) @ directions)

    tree = KDTree(np.concatenate([project(block) for block in anchors.stored()]))

    def find(rows: NDArray[Any]) -> Indices:
        _, nearest = tree.query(project(rows), p=np.inf, distance_upper_bound=reach)
        near, found = np.flatnonzero(nearest < len(anchors)), np.full(len(rows), -1)
        if len(near):
            theirs = np.concatenate(list(anchors.stored(nearest[near])))
            close = (np.abs(rows[near] - theirs) <= tolerance).all(axis=1)
            copies = near[close & (np.count_nonzero(theirs % 1, axis=1) >= _FEWEST_FRACTIONS)]
            found[copies] = nearest[copies]
        return found

    return find
