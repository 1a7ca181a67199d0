"""Forward KL between softmax distributions, for NumPy and torch alike."""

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
    xp = np if isinstance(before, np.ndarray) else array_namespace(before)
    rows, choices = before.shape
    block = max(2, _CPU_BLOCK // choices) if str(before.device) == "cpu" else rows
    with np.errstate(all="ignore"):
        if rows <= block:
            kl, flipped = _block_kl(xp, before, after)
        else:
            parts = [
                _block_kl(xp, before[i : i + block], after[i : i + block]) for i in range(0, rows, block)
            ]
            kl, flipped = (xp.concat(column) for column in zip(*parts, strict=True))
        return np.maximum(on_host(kl), 0.0), on_host(flipped)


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
