"""Which rows become anchors. This sees values only."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from caba._anchors.selection import lots
from caba._retention.scores import Indices

Link = tuple[int, int]


def links(keys: Iterable[Hashable]) -> list[Link]:
    """Each row whose key came before, with the first row that had it."""
    first: dict[Hashable, int] = {}
    return [(row, seen) for row, key in enumerate(keys) if (seen := first.setdefault(key, row)) != row]


def units_of(count: int, linked: Sequence[Link]) -> Indices:
    """A number from 0 for each row, shared by rows that are linked directly or through others."""
    if not linked:
        return np.arange(count)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(linked), bool), tuple(np.array(linked).T)), shape=(count, count))
    return np.asarray(connected_components(graph, directed=False)[1], np.intp)


def draw(units: Indices, digests: Sequence[str], target: float, seed: int) -> NDArray[np.bool_]:
    """Mark whole units until about `target` rows are marked. One unit at least is, and one is not.

    A unit's lot comes from the seed and its content, so the order of the rows does not matter.
    """
    sizes = np.bincount(units)
    least: dict[int, str] = {}
    for unit, digest in zip(units.tolist(), digests, strict=True):
        # Not the least lot of its rows, which would favour large units.
        least[unit] = min(digest, least.get(unit, digest))
    order = np.argsort(lots([least[unit] for unit in range(len(sizes))], seed), kind="stable")
    chosen: list[int] = []
    missing = target
    for unit, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        if missing <= 0.5 or len(chosen) == len(sizes) - 1:
            break
        if size < 2 * missing:
            chosen.append(unit)
            missing -= size
    # Where every unit overshoots, the smallest ones overshoot least.
    return np.isin(units, chosen or [next(unit for unit in order if sizes[unit] <= 2 * sizes.min())])


def near(marked: NDArray[np.bool_], distance: int) -> NDArray[np.bool_]:
    """The unmarked rows within this many rows of a marked one."""
    totals, rows = np.concatenate([[0], np.cumsum(marked)]), np.arange(len(marked))
    distance = min(distance, len(marked))
    within = totals[np.minimum(rows + distance + 1, len(marked))] - totals[np.maximum(rows - distance, 0)]
    return np.asarray((within > 0) & ~marked)
