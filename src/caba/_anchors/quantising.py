"""Quantising feature anchors, and measuring what that costs."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caba._anchors.features import FeatureAnchors
from caba._anchors.matrix import FileMatrix
from caba._anchors.quantised import Origins, codes_of
from caba._anchors.sets import AnchorSet, content_digests, read_anchors, save
from caba._errors import InputError
from caba._files.folders import replacing_file

# A feature is lost once its rounding error is this share of its own variation.
_MOST_NOISE = 0.25


def quantised(anchors: AnchorSet) -> FeatureAnchors:
    """The same anchors at one byte a feature. Their `eta` is the furthest that one moved.

    Raises:
        InputError: They are not features, or a feature is too small beside the others to survive.
    """
    if not isinstance(anchors, FeatureAnchors) or not len(anchors):
        raise InputError(f"{anchors.source}: only rows of features for a linear head can be quantised.")
    if anchors.origins:
        return anchors
    if anchors.largest > 1e30:
        raise InputError(f"{anchors.source}: a feature is {anchors.largest:.3g}, too large to quantise.")
    first = next(anchors.stored(np.zeros(1, np.intp))).astype(np.float64)
    errors, sums = [], np.zeros((3, anchors.width))

    def rounded() -> Iterator[NDArray[Any]]:
        for block in anchors.stored():
            held = np.multiply(*codes_of(block))
            moved, offsets = np.square(held.astype(np.float64) - block), block - first
            errors.append(np.sqrt(moved.sum(axis=1)))
            sums[:] += [moved.sum(axis=0), offsets.sum(axis=0), np.square(offsets).sum(axis=0)]
            yield held

    matrix = FileMatrix.from_blocks(rounded(), anchors.width, np.dtype("<f4"))
    noise, variance = sums[0], sums[2] - sums[1] ** 2 / len(anchors)
    if len(lost := np.flatnonzero((variance > 0) & (noise > _MOST_NOISE**2 * variance))):
        name = repr(anchors.columns[lost[0]]) if anchors.columns else f"{lost[0]} (counting from 0)"
        raise InputError(
            f"{anchors.source}: feature {name} varies so little beside the largest that one byte would lose "
            "it. Keep these anchors as they are."
        )
    return FeatureAnchors(
        matrix,
        anchors.source,
        ids=anchors.ids if anchors.has_ids else None,
        tags=anchors.tags,
        labels=anchors.labels,
        tasks=anchors.tasks,
        columns=anchors.columns,
        partly_named=anchors.partly_named,
        origins=Origins(np.array(content_digests(anchors), "S64"), np.concatenate(errors)),
    )


def write_quantised(anchors: Any, out: Path) -> FeatureAnchors:
    """Quantise a file of features into a new `.npz`.

    Raises:
        InputError: They cannot be quantised, or the file exists or cannot be written.
    """
    if out.suffix != ".npz" or os.path.lexists(out):
        raise InputError(f"{out}: give --out the name of a new .npz file.")
    small = quantised(read_anchors(anchors))
    try:
        with replacing_file(out) as draft:
            save(small, draft.parent).replace(draft)
    except OSError as error:
        raise InputError(f"{out}: cannot be written ({error.strerror}). Check the path.") from error
    return small
