"""Anchors that are rows of features."""

import copy
import hashlib
import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caba._anchors.matrix import BLOCK_VALUES, Matrix, blocks, runs
from caba._anchors.names import require_distinct
from caba._anchors.quantised import Origins
from caba._errors import InputError
from caba._files.limits import MOST_ROWS, too_many
from caba._retention.scores import Indices

Column = Sequence[Any] | NDArray[Any]


class FeatureAnchors:
    """A checked matrix of anchors × features.

    Attributes:
        source: The file's name, for messages.
        columns: The features' names, if the source gave them.
        partly_named: Some rows came from a source without those names, so the order cannot be changed.
        largest: The largest magnitude of any feature.
        origins: The rows that these stand for, if any were quantised.
        exact_type: The narrower of float32 and float64 that holds the source's values.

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
        labels: Column | None = None,
        tasks: Column | None = None,
        columns: Sequence[str] | None = None,
        partly_named: bool = False,
        origins: Origins | None = None,
    ) -> None:
        if len(matrix.shape) != 2 or matrix.dtype.kind not in "fiub":
            raise InputError(
                f"{source}: found {matrix.dtype} values of shape {matrix.shape}. "
                "A linear head's anchors are numbers, one row an anchor and one column a feature."
            )
        self.source, self.columns, self.partly_named = source, columns, partly_named
        self._ids, self._tags, self._labels, self._tasks = ids, tags, labels, tasks
        self.origins = origins
        self._count, self.width = matrix.shape
        if self._count > MOST_ROWS:
            raise too_many(source, MOST_ROWS)
        for name, values in (("id", ids), ("tag", tags)):
            if values is not None and len(values) != len(self):
                raise InputError(f"{source}: {len(values)} {name}s for {len(self)} anchors. Give one a row.")
        require_distinct(ids or [], source)
        self.exact_type = "<f4" if matrix.dtype.kind == "f" and matrix.dtype.itemsize <= 4 else "<f8"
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
        return None if self._tags is None else self._tags[anchor] or None

    @property
    def eta(self) -> float | None:
        """The furthest that quantising moved an anchor; None if none was quantised."""
        return float(self.origins.errors.max(initial=0)) if self.origins else None

    @property
    def has_ids(self) -> bool:
        return self._ids is not None

    @property
    def has_labels(self) -> bool:
        return self._labels is not None

    @cached_property
    def ids(self) -> list[str]:
        return list(map(str, range(len(self))) if self._ids is None else self._ids)

    @cached_property
    def tags(self) -> list[str | None]:
        return self._texts(self._tags)

    @cached_property
    def labels(self) -> list[str | None]:
        """Each row's label as text, or None."""
        return self._texts(self._labels)

    @cached_property
    def tasks(self) -> list[str | None]:
        return self._texts(self._tasks)

    def with_labels(self, labels: Column) -> "FeatureAnchors":
        """The same rows with these labels.

        Raises:
            InputError: There is not one for each row.
        """
        if (count := np.size(labels)) != len(self):
            raise InputError(f"There are {count:,} labels for {len(self):,} rows. Give one a row.")
        labelled = copy.copy(self)
        labelled._labels, labelled.__dict__["labels"] = labels, self._texts(labels)
        return labelled

    def _texts(self, values: Column | None) -> list[str | None]:
        # One-hot labels and the like are not one value a row, and are no reason to refuse anchors.
        if values is None or len(cells := np.asarray(values, object).ravel().tolist()) != len(self):
            return [None] * len(self)
        cells = [cell.decode(errors="replace") if isinstance(cell, bytes) else cell for cell in cells]
        return [None if cell is None or cell != cell else str(cell) or None for cell in cells]

    def rows(self, anchors: Indices) -> list[NDArray[np.float64]]:
        """The anchors' features, in consecutive pieces that copy nothing needlessly."""
        return [self._slice(run) for run in runs(anchors)]

    def inputs(self, anchors: Indices | slice) -> NDArray[np.float64]:
        """The anchors' features as one matrix."""
        return self._slice(anchors) if isinstance(anchors, slice) else np.concatenate(self.rows(anchors))

    def row(self, anchor: int) -> NDArray[np.float64]:
        """One anchor's features, as a matrix of one row."""
        return self._slice(slice(anchor, anchor + 1))

    def _slice(self, run: slice) -> NDArray[np.float64]:
        return np.asarray(self._matrix[run][:, self._order], np.float64)

    def stored(self, anchors: Indices | None = None) -> Iterator[NDArray[Any]]:
        """All rows, or these, in bounded pieces: in the source's column order and in `exact_type`."""
        if anchors is None:
            for _, block in blocks(self._matrix):
                yield np.ascontiguousarray(block, self.exact_type)
            return
        height = max(1, BLOCK_VALUES // max(1, self.width))
        for start in range(0, len(anchors), height):
            pieces = [self._matrix[run] for run in runs(anchors[start : start + height])]
            yield np.ascontiguousarray(np.concatenate(pieces), self.exact_type)

    def reorder(self, columns: list[int]) -> None:
        """Have `rows` give the features in this order.

        Raises:
            InputError: Only some of the rows have named features.
        """
        if self.partly_named and columns != sorted(columns):
            raise InputError(
                f"{self.source}: some anchors have no column names, and the others are not in the heads' "
                "order. Give every file the heads' feature names, or their order."
            )
        self._order = columns

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the shape, the ids and the values."""
        digest = hashlib.sha256(json.dumps([len(self), self.width, self.exact_type]).encode())
        if self._ids is not None:
            digest.update(json.dumps(list(self._ids)).encode())
        for block in self.stored():
            digest.update(block.data)
        return digest.hexdigest()

    def _check(self, start: int, block: NDArray[np.float64]) -> float:
        low, high = float(block.min(initial=0)), float(block.max(initial=0))
        if not -np.inf < low <= high < np.inf:
            row, column = np.argwhere(~np.isfinite(block))[0]
            raise InputError(
                f"{self.source}: anchor {self.id(start + row)!r} has {block[row, column]} in feature "
                f"{column} (counting from 0). Mend or remove that anchor."
            )
        return max(-low, high)
