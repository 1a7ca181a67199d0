"""Anchors as points, for coverage. No model is run: text is embedded by its spelling, not its meaning."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from caba._anchors.inputs import InputAnchors
from caba._anchors.sets import AnchorSet
from caba._anchors.texts import TextAnchors
from caba._errors import InputError

MOST_VALUES = 1 << 29
_BITS = 10
_MIXER = np.uint32(2654435761)


def metric_of(anchors: AnchorSet) -> str:
    """What a distance between two embedded anchors is."""
    if isinstance(anchors, InputAnchors):
        return "Euclidean distance between inputs, with each text as a unit vector of hashed letter triples"
    if isinstance(anchors, TextAnchors):
        return "Euclidean distance between unit vectors of hashed letter triples, from 0 to 1.41"
    return "Euclidean distance between feature vectors"


def embed(anchors: AnchorSet) -> NDArray[Any]:
    """One row an anchor.

    Raises:
        InputError: The rows are too many to hold in memory.
    """
    if isinstance(anchors, InputAnchors):
        width = sum(v[:1].size if v.dtype.kind in "fiub" else 1 << _BITS for v in anchors.columns.values())
    else:
        width = 1 << _BITS if isinstance(anchors, TextAnchors) else anchors.width
    if len(anchors) * width > MOST_VALUES:
        raise InputError(
            f"{anchors.source}: coverage holds every anchor in memory, and takes {MOST_VALUES // width:,} of "
            f"these at most, not {len(anchors):,}. Select by reservoir down to that number first."
        )
    if isinstance(anchors, InputAnchors):
        return np.hstack([_coordinates(values) for values in anchors.columns.values()])
    if isinstance(anchors, TextAnchors):
        return np.array([_triples(" ".join(item.passages())) for item in anchors.items])
    return np.concatenate(list(anchors.stored()))


def _coordinates(values: NDArray[Any]) -> NDArray[Any]:
    if values.dtype.kind in "fiub":
        return np.nan_to_num(values.reshape(len(values), -1).astype(np.float32), posinf=0, neginf=0)
    return np.array([_triples(str(cell)) for cell in values])


def _triples(text: str) -> NDArray[np.float32]:
    """The square root of each bin's share of the lower-case text's triples of UTF-8 bytes."""
    text = " ".join(text.casefold().split())
    codes = np.frombuffer(f" {text}  ".encode(errors="replace"), np.uint8).astype(np.uint32)
    bins = (codes[:-2] << 16 | codes[1:-1] << 8 | codes[2:]) * _MIXER >> (32 - _BITS)
    return np.sqrt(np.bincount(bins, minlength=1 << _BITS) / len(bins), dtype=np.float32)
