"""Choosing which anchors to keep at a capacity. These functions see values only, and change nothing."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caba._anchors.coverage import k_centres
from caba._anchors.embedding import embed, metric_of
from caba._anchors.sets import AnchorSet, content_digests
from caba._errors import InputError
from caba._retention.scores import Indices

Method = Literal["reservoir", "coverage", "conflict"]


@dataclass(frozen=True, eq=False)
class Selection:
    """Which anchors stay.

    Attributes:
        kept: Their indices, ascending. Every pinned anchor is among them.
        dropped: The others, ascending.
        radius: After "coverage", no anchor of the set is further than this from a kept one. It says nothing
            about inputs outside the set.
        metric: What that distance is, in words.
    """

    method: Method
    kept: Indices
    dropped: Indices
    radius: float | None = None
    metric: str | None = None


def select(
    anchors: AnchorSet,
    capacity: int,
    *,
    method: Method = "reservoir",
    pinned: Sequence[int] | Indices = (),
    conflict: ArrayLike | None = None,
    seed: int = 0,
) -> Selection:
    """Keep at most `capacity` anchors: the pinned ones, and the rest by a method.

    Args:
        anchors: Every anchor on offer.
        capacity: How many to keep.
        method: "reservoir" keeps a uniform sample. Each anchor's lot is drawn from the seed and its content,
            so selecting again after each addition equals selecting once from all that were ever offered.
            "coverage" is greedy k-centre, whose radius is at most twice the best possible. "conflict" keeps
            the highest scores, and draws lots among equal ones.
        pinned: The indices of anchors that must stay.
        conflict: For "conflict", one score an anchor, such as the most KL that any candidate gave it.
        seed: For the lots.

    Raises:
        InputError: The capacity is below 1 or below the pinned anchors, or the scores are missing.
    """
    count, fixed = len(anchors), np.unique(np.asarray(pinned, np.intp))
    if len(fixed) and not 0 <= fixed[0] <= fixed[-1] < count:
        raise IndexError(f"{anchors.source} has {count} anchors")
    if method not in get_args(Method):
        raise InputError(f"The method is {method!r}. Use one of {', '.join(get_args(Method))}.")
    if capacity < max(1, len(fixed)):
        raise InputError(
            f"The capacity is {capacity:,}, and {len(fixed):,} anchors are pinned. "
            f"Give a capacity of at least {max(1, len(fixed)):,}."
        )
    radius = metric = None
    if method == "coverage":
        metric = metric_of(anchors)
        kept, radius = (
            k_centres(embed(anchors), capacity, fixed) if capacity < count else (np.arange(count), 0.0)
        )
    else:
        order = np.argsort(lots(content_digests(anchors), seed), kind="stable")
        if method == "conflict":
            order = order[np.argsort(-_scores(conflict, count)[order], kind="stable")]
        kept = np.concatenate([fixed, order[~np.isin(order, fixed)]])[:capacity]
    return Selection(method, np.sort(kept), np.setdiff1d(np.arange(count), kept), radius, metric)


def lots(digests: Sequence[str], seed: int) -> NDArray[np.uint64]:
    """A uniform draw for each digest, the same on every platform and in every release."""
    drawn = b"".join(hashlib.sha256(f"{seed}:{digest}".encode()).digest()[:8] for digest in digests)
    return np.frombuffer(drawn, ">u8").astype(np.uint64)


def _scores(conflict: ArrayLike | None, count: int) -> NDArray[np.float64]:
    if conflict is None or (scores := np.asarray(conflict, np.float64)).shape != (count,):
        raise InputError(f"Selecting by conflict needs one score for each of the {count:,} anchors.")
    # As in the gate, NaN is worse than any number.
    return np.where(np.isnan(scores), np.inf, scores)
