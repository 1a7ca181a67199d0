"""Anchors that are rows of features."""

import hashlib
import json
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from caba._anchors.matrix import BLOCK_VALUES, Matrix, blocks, runs
from caba._anchors.names import require_distinct
from caba._errors import InputError
from caba._retention.scores import Indices


class FeatureAnchors:
    """A checked matrix of anchors × features.

    Attributes:
        source: The file's name, for messages.
        columns: The features' names, if the source gave them.
        largest: The largest magnitude of any feature.

    Raises:
        InputError: The matrix is not two-dimensional, numeric and finite, or ids repeat.
    """

    def __init__(
        self,
        matrix: Matrix,
        source: str,
        *,
        ids: Sequence[str] | None = None,
        tags: Sequence[str | None] | None = None,
        columns: Sequence[str] | None = None,
    ) -> None:
        if len(matrix.shape) != 2 or matrix.dtype.kind not in "fiub":
            raise InputError(
                f"{source}: found {matrix.dtype} values of shape {matrix.shape}. "
                "A linear head's anchors are numbers, one row an anchor and one column a feature."
            )
        self.source, self.columns, self._ids, self._tags = source, columns, ids, tags
        self._count, self.width = matrix.shape
        for name, values in (("id", ids), ("tag", tags)):
            if values is not None and len(values) != len(self):
                raise InputError(f"{source}: {len(values)} {name}s for {len(self)} anchors. Give one a row.")
        require_distinct(ids or [], source)
        self._exact_type = "<f4" if matrix.dtype.kind == "f" and matrix.dtype.itemsize <= 4 else "<f8"
        self._order: list[int] | slice = slice(None)
        small = len(self) * self.width <= BLOCK_VALUES
        self._matrix = matrix[:].astype(np.float64, order="C") if small else matrix
        self.largest = max((self._check(start, block) for start, block in blocks(matrix)), default=0.0)
        if not small:
            self.digest  # noqa: B018 - Without a private copy, hash before the caller can change the rows.

    def __len__(self) -> int:
        return self._count

    def id(self, anchor: int) -> str:
        """The anchor's id: by default its row number from 0."""
        return str(anchor) if self._ids is None else self._ids[anchor]

    def tag(self, anchor: int) -> str | None:
        return None if self._tags is None else self._tags[anchor]

    def rows(self, anchors: Indices) -> list[NDArray[np.float64]]:
        """The anchors' features, in consecutive pieces that copy nothing needlessly."""
        return [self._slice(run) for run in runs(anchors)]

    def row(self, anchor: int) -> NDArray[np.float64]:
        """One anchor's features, as a matrix of one row."""
        return self._slice(slice(anchor, anchor + 1))

    def _slice(self, run: slice) -> NDArray[np.float64]:
        return np.asarray(self._matrix[run][:, self._order], np.float64)

    def reorder(self, columns: list[int]) -> None:
        """Have `rows` give the features in this order."""
        self._order = columns

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the shape, the ids and the values."""
        digest = hashlib.sha256(json.dumps([len(self), self.width, self._exact_type]).encode())
        if self._ids is not None:
            digest.update(json.dumps(list(self._ids)).encode())
        for _, block in blocks(self._matrix):
            digest.update(np.ascontiguousarray(block, self._exact_type).data)
        return digest.hexdigest()

    def _check(self, start: int, block: NDArray[np.float64]) -> float:
        low, high = float(block.min(initial=0)), float(block.max(initial=0))
        if not -np.inf < low <= high < np.inf:
            row, column = np.argwhere(~np.isfinite(block))[0]
            raise InputError(
                f"{self.source}: anchor {self.id(start + row)!r} has {block[row, column]} in feature {column} "
                "(counting from 0). Mend or remove that anchor."
            )
        return max(-low, high)
