"""What a change does to the right answers. A label is a column of the logits, one a scored position."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from caba._retention.divergence import Array, by_blocks, log_softmax, log_total, on_host
from caba._retention.outputs import Categorical
from caba._retention.scores import Indices

Labels: TypeAlias = Callable[[Indices], Indices]
"""From anchors to the label of each of their scored positions."""

NO_LABEL = -1
UNKNOWN_LABEL = -2


def class_labels(labels: Callable[[], Sequence[Any]], classes: Sequence[Any]) -> Labels:
    """Match a classifier's anchors to its classes by name. `labels` gives one each, or None, when needed."""

    @cache
    def columns() -> Indices:
        known: dict[Any, int] = {plain_label(name): column for column, name in enumerate(classes)}
        given = labels()
        found = {x: NO_LABEL if x is None else known.get(plain_label(x), UNKNOWN_LABEL) for x in set(given)}
        return np.fromiter(map(found.__getitem__, given), np.intp, len(given))

    return lambda anchors: columns()[anchors]


def plain_label(label: object) -> str:
    """A label as text. A column of whole numbers often comes back from a data frame as 3.0."""
    return str(label).strip().removesuffix(".0")


def mended(before: Array, after: Array, labels: Indices, flipped: NDArray[np.bool_]) -> NDArray[np.int8]:
    """1 where the top choice became the label, −1 where it ceased to be, else 0."""
    change = np.zeros(len(labels), np.int8)
    if len(rows := np.flatnonzero(flipped & (labels >= 0))):
        was, is_now = (on_host(side[rows].argmax(1)) == labels[rows] for side in (before, after))
        change[rows] = is_now.astype(np.int8) - was
    return change


def beyond_corrections(divergence: str, before: Array, after: Array, labels: Indices) -> NDArray[np.float64]:
    """The divergence that is left once `before` has given the label as much as `after` does.

    The other choices give up probability in proportion, so a shuffle among wrong answers is still charged.
    Where the label lost probability, or there is none, nothing is free.
    """

    def block(xp: Any, before: Array, after: Array, labels: Indices) -> tuple[Array]:
        before, after = log_softmax(xp, before), log_softmax(xp, after)
        right = _is_label(xp, before, xp.asarray(labels, device=before.device))
        was, is_now = (log_total(xp, xp.where(right, -xp.inf, side)) for side in (before, after))
        corrects = (is_now < was) & xp.any(right, axis=1, keepdims=True)
        corrected = xp.where(corrects, xp.where(right, after, before + (is_now - was)), before)
        return (xp.asarray(Categorical().compare(divergence, corrected, after)[0]),)

    return by_blocks(block, before, after, labels)[0]


def extra_bits(before: Array, after: Array, labels: Indices) -> NDArray[np.float64]:
    """How many more bits `after` needs for the label or, where there is none, for the top choice before."""

    def block(xp: Any, before: Array, after: Array, labels: Indices) -> tuple[Array, ...]:
        right = _is_label(xp, before, _or_top_choice(xp, before, labels))
        return tuple(xp.sum(xp.where(right, log_softmax(xp, side), 0.0), axis=1) for side in (before, after))

    was, is_now = by_blocks(block, before, after, labels)
    with np.errstate(invalid="ignore"):
        # An infinite gain on one anchor must not pay for every loss on the others.
        return np.where(was == -np.inf, 0.0, was - is_now) / math.log(2)


def matches(before: Array, after: Array, labels: Indices, *, tie: float) -> NDArray[np.float64]:
    """Two columns: whether the label may have been the top choice, and whether it surely is now.

    Logits within `tie` of each other could have either order.
    """
    was, is_now = by_blocks(_block_leads, before, after, labels)
    return np.column_stack([was >= -tie, is_now > tie]).astype(np.float64)


def _block_leads(xp: Any, before: Array, after: Array, labels: Indices) -> tuple[Array, ...]:
    right = _is_label(xp, before, _or_top_choice(xp, before, labels))
    return tuple(
        xp.max(xp.where(right, side, -xp.inf), axis=1) - xp.max(xp.where(right, -xp.inf, side), axis=1)
        for side in (before, after)
    )


def _or_top_choice(xp: Any, logits: Array, labels: Indices) -> Array:
    given = xp.asarray(labels, device=logits.device)
    return xp.where(given >= 0, given, xp.argmax(logits, axis=1))


def _is_label(xp: Any, logits: Array, labels: Array) -> Array:
    return xp.arange(logits.shape[1], device=logits.device) == labels[:, None]
