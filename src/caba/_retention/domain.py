"""Where inputs are declared to lie, and how well anchors cover that. Distances are Euclidean."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_TIGHT_ENOUGH = 1.01
_MOST_CELLS, _MOST_DIMENSIONS = 100_000, 10
_PROBES = 256


@dataclass(frozen=True)
class Domain:
    """A ball or, given `half`, the box inside it with these half-widths."""

    centre: NDArray[np.float64]
    radius: float
    half: NDArray[np.float64] | None = None

    @classmethod
    def box(cls, low: NDArray[np.float64], high: NDArray[np.float64]) -> "Domain":
        half = (high - low) / 2
        return cls(low + half, float(np.linalg.norm(half)), half)

    def outside(self, rows: NDArray[np.float64], *, slack: float) -> int:
        """How many rows are further than `slack` from it."""
        offsets = np.abs(rows - self.centre)
        if self.half is None:
            beyond = np.linalg.norm(offsets, axis=1) - self.radius
        else:
            beyond = np.linalg.norm(np.maximum(offsets - self.half, 0), axis=1)
        return int(np.count_nonzero(beyond > slack + 1e-6 * self.radius))


def covering_radius(anchors: NDArray[np.float64], domain: Domain) -> float:
    """A proved upper bound on the distance from any point of the domain to its nearest anchor.

    No point of a cell is further than the cell's centre is, plus half its diagonal. Cells that could hold
    the furthest point are halved until the bound is within 1% of the truth or there are too many.
    """
    from scipy.spatial import KDTree

    offsets, width = anchors - domain.centre, len(domain.centre)
    bound = float(np.linalg.norm(offsets, axis=1).min()) + domain.radius
    if width > _MOST_DIMENSIONS:
        return bound * (1 + 1e-9)
    tree, cells, found = KDTree(offsets), np.zeros((1, width)), 0.0
    half = np.full(width, domain.radius) if domain.half is None else domain.half.copy()
    for _ in range(40 * width):
        reach, from_centre = float(np.linalg.norm(half)), np.linalg.norm(cells, axis=1)
        distances = tree.query(cells)[0]
        found = max(found, float(distances.max(where=from_centre <= domain.radius, initial=0)))
        in_doubt = (distances + reach > _TIGHT_ENOUGH * found) & (from_centre - reach <= domain.radius)
        bound = min(bound, float(np.max(distances + reach, where=in_doubt, initial=_TIGHT_ENOUGH * found)))
        cells = cells[in_doubt]
        if not 0 < len(cells) <= _MOST_CELLS + 2 * len(anchors):
            break
        axis = int(half.argmax())
        half[axis] /= 2
        move = np.eye(width)[axis] * half[axis]
        cells = np.concatenate([cells - move, cells + move])
    return bound * (1 + 1e-9)


def observed_gap(anchors: NDArray[np.float64]) -> float:
    """The furthest that some of the anchors are from their nearest neighbour. It bounds nothing."""
    centred = anchors - anchors.mean(axis=0)
    squares, worst = np.einsum("ij,ij->i", centred, centred), 0.0
    probes = np.unique(np.linspace(0, len(anchors) - 1, _PROBES).astype(np.intp))
    for rows in np.array_split(probes, min(len(probes), 1 + len(anchors) // 16384)):
        squared = squares[rows, None] - 2 * centred[rows] @ centred.T + squares
        squared[np.arange(len(rows)), rows] = np.inf
        worst = max(worst, float(squared.min(axis=1).max()))
    return math.sqrt(worst)


def log_anchors_needed(domain: Domain, *, coverage: float, density: float, delta: float) -> float:
    """The natural log of Theorem 2's count, log(N/δ)/μ: enough independent anchors to be a `coverage`-net.

    N balls of radius coverage/2 cover the domain, and each has probability at least μ if the inputs' density
    is everywhere at least `density` times the uniform one. It fails with probability at most `delta`.
    """
    if domain.half is None:
        # Centres of a maximal packing. Each ball holds one of half its radius that is inside the domain.
        width, ratio = len(domain.centre), max(1.0, 4 * domain.radius / coverage)
        log_balls, log_mass = width * math.log1p(ratio), -width * math.log(ratio)
    else:
        # Equal cells whose diagonal is at most `coverage`.
        sides = 2 * domain.half[domain.half > 0]
        log_balls = float(np.log(np.maximum(1, np.ceil(sides * math.sqrt(len(sides)) / coverage))).sum())
        log_mass = -log_balls
    return math.log(log_balls - math.log(delta)) - log_mass - math.log(density)
