"""Feature anchors at one byte a feature, and what is kept of the rows that they stand for.

Each row is whole numbers times a power of two. That is exact in float32, and quantising it again changes
nothing, so a set can be cut and joined as plain features and still be saved small.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

CODES = "quantised_features"
"""The archive member of the whole numbers. It is not called features, so that nothing reads it as such."""
LARGEST_CODE = 127


@dataclass(frozen=True)
class Origins:
    """Each anchor's row as it was given.

    Attributes:
        digests: Their content digests, so that a copy of one is still recognised.
        errors: Their Euclidean distances from the rows that are held.
    """

    digests: NDArray[np.bytes_]
    errors: NDArray[np.float64]


def codes_of(rows: NDArray[Any]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """The nearest whole numbers, and each row's scale as a column."""
    peaks = np.abs(rows, dtype=np.float64).max(axis=1, keepdims=True, initial=0)
    scale = np.exp2(np.ceil(np.log2(np.maximum(peaks / LARGEST_CODE, 2.0**-100))))
    return np.rint(rows / scale).astype(np.int8), scale.astype(np.float32)
