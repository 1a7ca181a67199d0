"""Divergences between softmax distributions, for NumPy and torch alike."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from array_api_compat import array_namespace, to_device
from numpy.typing import NDArray

Array: TypeAlias = Any
"""A NumPy array or a torch tensor, on any device."""

# On a CPU, a block and its temporaries should stay in cache. An accelerator takes the rows whole.
_CPU_BLOCK = 1 << 19


def on_host(array: Array) -> NDArray[Any]:
    """The array as NumPy's."""
    return array if isinstance(array, np.ndarray) else np.asarray(to_device(array, "cpu"))


def forward_kl(before: Array, after: Array) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """KL(softmax(before) ‖ softmax(after)) in nats for each row, and whether its top choice changed.

    Both are logits of shape (rows, choices), in float32 or float64; sums are taken in float64. A choice
    that `before` rules out (−∞) adds nothing. One that only `after` rules out gives +∞. NaN stays NaN.
    """
    kl, flipped = by_blocks(_block_kl, before, after)
    return np.maximum(kl, 0.0), flipped


def jensen_shannon(before: Array, after: Array) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Like `forward_kl`: the mean of each side's KL to the even mixture of the two. At most log 2."""
    divergence, flipped = by_blocks(_block_jensen_shannon, before, after)
    return np.maximum(divergence, 0.0), flipped


def total_variation(before: Array, after: Array) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Like `forward_kl`: the share of the probability that moved."""
    moved, flipped = by_blocks(_block_total_variation, before, after)
    return moved, flipped


def by_blocks(function: Callable[..., tuple[Array, ...]], *arrays: Array) -> list[NDArray[Any]]:
    """Call `function(xp, *arrays)` on a few rows at a time, and bring its columns to the host."""
    first = arrays[0]
    xp = np if isinstance(first, np.ndarray) else array_namespace(first)
    rows, choices = first.shape
    block = max(2, _CPU_BLOCK // choices) if str(first.device) == "cpu" else rows
    with np.errstate(all="ignore"):
        if rows <= block:
            return list(map(on_host, function(xp, *arrays)))
        parts = [function(xp, *(a[i : i + block] for a in arrays)) for i in range(0, rows, block)]
        return [on_host(xp.concat(column)) for column in zip(*parts, strict=True)]


def log_total(xp: Any, logs: Array) -> Array:
    """The log of each row's sum of exponentials, as a column; −∞ for a row of −∞."""
    top = xp.max(logs, axis=1, keepdims=True)
    top = xp.where(xp.isfinite(top), top, 0.0)
    return xp.log(xp.sum(xp.exp(logs - top), axis=1, keepdims=True)) + top


def log_softmax(xp: Any, logits: Array) -> Array:
    """Log-probabilities in float64."""
    logits = xp.asarray(logits, dtype=xp.float64)
    logits = logits - xp.max(logits, axis=1, keepdims=True)
    return logits - xp.log(xp.sum(xp.exp(logits), axis=1, keepdims=True))


def _flipped(xp: Any, before: Array, after: Array) -> Array:
    tops = [side == xp.max(side, axis=1, keepdims=True) for side in (before, after)]
    return ~xp.any(tops[0] & tops[1], axis=1)


def _block_jensen_shannon(xp: Any, before: Array, after: Array) -> tuple[Array, Array]:
    sides = log_softmax(xp, before), log_softmax(xp, after)
    middle = xp.logaddexp(*sides) - math.log(2)
    terms = sum(xp.where(side == -xp.inf, 0.0, xp.exp(side) * (side - middle)) for side in sides)
    return xp.sum(terms, axis=1) / 2, _flipped(xp, before, after)


def _block_total_variation(xp: Any, before: Array, after: Array) -> tuple[Array, Array]:
    moved = xp.abs(xp.exp(log_softmax(xp, before)) - xp.exp(log_softmax(xp, after)))
    return xp.sum(moved, axis=1) / 2, _flipped(xp, before, after)


def _block_kl(xp: Any, before: Array, after: Array) -> tuple[Array, Array]:
    before = before - xp.max(before, axis=1, keepdims=True)
    after = after - xp.max(after, axis=1, keepdims=True)
    mass = xp.exp(before)
    total = xp.sum(mass, axis=1, dtype=xp.float64)
    normaliser = xp.log(xp.sum(xp.exp(after), axis=1, dtype=xp.float64) / total)
    # Both rows peak at exactly 0, so their sum does too unless no choice tops them both.
    flipped = xp.max(before + after, axis=1) < 0
    terms = before - after
    terms *= mass
    kl = xp.sum(terms, axis=1, dtype=xp.float64) / total + normaliser
    if not xp.all(xp.isfinite(kl)):
        possible = before != -xp.inf
        terms = xp.where(possible, xp.where(after == -xp.inf, xp.inf, terms), 0.0)
        kl = xp.sum(terms, axis=1, dtype=xp.float64) / total + normaliser
    return kl, flipped


def softmax(logits: Array) -> NDArray[np.float64]:
    """Probabilities along the last axis, in float64 on the host."""
    values = on_host(logits).astype(np.float64)
    with np.errstate(all="ignore"):
        mass = np.exp(values - values.max(axis=-1, keepdims=True))
        probabilities: NDArray[np.float64] = mass / mass.sum(axis=-1, keepdims=True)
    return probabilities
