"""The path between two linear heads: interpolate the weights, and round to the candidate's type."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caba._anchors.features import FeatureAnchors
from caba._anchors.matrix import BLOCK_VALUES
from caba._errors import InputError, some
from caba._models.linear.files import HeadFile, head_bytes
from caba._models.linear.head import Head, affine_logits
from caba._models.update import Comparator, Provenance, Update
from caba._progress import Progress
from caba._retention.allowance import AffineRounding
from caba._retention.labels import class_labels
from caba._retention.scores import Indices
from caba._retention.seam import Policy
from caba._retention.steps import Steps


class _Rows:
    """Feature anchors as a layout: one scored position each."""

    def __init__(self, anchors: FeatureAnchors, head: Head) -> None:
        self.anchors, self._classes = anchors, head.classes
        self._height = max(1, BLOCK_VALUES // max(head.weight.shape))
        self._last: tuple[Indices | None, list[NDArray[np.float64]]] = (None, [])

    def pieces(self, batch: Indices) -> list[NDArray[np.float64]]:
        # Both policies ask for each batch: read it once.
        if self._last[0] is not batch:
            self._last = (batch, self.anchors.rows(batch))
        return self._last[1]

    def batches(self, anchors: Indices) -> Iterator[Indices]:
        return (anchors[start : start + self._height] for start in range(0, len(anchors), self._height))

    def counts(self, anchors: Indices) -> Indices:
        return np.ones(len(anchors), np.intp)

    def context(self, anchor: int, position: int) -> None:  # noqa: ARG002
        return None

    def choice(self, index: int) -> str:
        return str(index if self._classes is None else self._classes[index])


@dataclass
class _HeadPolicy:
    weight: NDArray[Any]
    bias: NDArray[Any]
    path: "_HeadPath"

    def predict(self, anchors: Indices) -> Iterator[NDArray[np.float64]]:
        yield affine_logits(self.weight, self.bias, self.path.rows.pieces(anchors))

    def predict_at(self, anchor: int, position: int) -> NDArray[np.float64]:  # noqa: ARG002
        return affine_logits(self.weight, self.bias, [self.path.rows.anchors.row(anchor)])

    def predict_in_bfloat16(self, anchors: Indices) -> Iterator[NDArray[np.float64]]:
        from ml_dtypes import bfloat16

        def rounded(values: NDArray[Any]) -> NDArray[np.float64]:
            return values.astype(bfloat16).astype(np.float64)

        pieces = list(map(rounded, self.path.rows.pieces(anchors)))
        yield rounded(affine_logits(rounded(self.weight), rounded(self.bias), pieces))

    def save(self, folder: Path) -> None:
        (folder / f"model{self.path.suffix}").write_bytes(head_bytes(self.model(), self.path.suffix))

    def model(self) -> Head:
        return Head(self.weight, self.bias, **self.path.names)


class _HeadPath:
    def __init__(self, current: Head, candidate: Head, rows: _Rows, suffix: str) -> None:
        self.rows, self.suffix = rows, suffix
        self.names: dict[str, Any] = {
            "classes": current.classes or candidate.classes,
            "features": current.features or candidate.features,
        }
        self.current = _HeadPolicy(current.weight.astype(np.float64), current.bias.astype(np.float64), self)
        self.candidate = _HeadPolicy(candidate.weight, candidate.bias, self)
        self._move = candidate.weight.astype(np.float64) - self.current.weight
        self._end_bias = candidate.bias.astype(np.float64)

    def at(self, step: float) -> Policy | None:
        start, end = self.current, self.candidate
        if step < 1:
            # A bias may be −∞, where the difference of two would be NaN.
            bias = np.where(
                start.bias == self._end_bias, start.bias, (1 - step) * start.bias + step * self._end_bias
            )
            weight = start.weight + step * self._move
            end = _HeadPolicy(weight.astype(end.weight.dtype), bias.astype(end.bias.dtype), self)
        return None if (end.bias == start.bias).all() and (end.weight == start.weight).all() else end


@dataclass(frozen=True)
class _Float64:
    rounding: AffineRounding

    def prepare(self, progress: Progress) -> None:
        pass

    def confirm(self, policy: Policy, anchor: int) -> bool:  # noqa: ARG002
        return True  # There is no shortcut to check, and the bound is proved.


def open_heads(old: HeadFile, new: HeadFile, anchors: FeatureAnchors) -> Update:
    """Bind two heads to the anchors.

    Raises:
        InputError: The heads differ in shape, classes or features, or do not fit the anchors.
    """
    heads = (old.head, aligned(new, old))
    check_anchors(anchors, heads)
    rows = _Rows(anchors, old.head if old.head.classes else heads[1])
    path = _HeadPath(*heads, rows, new.suffix)

    def reference(model: Any, _anchors: Indices, _progress: Progress) -> Comparator:
        file = HeadFile.read(model, "reference")
        head = aligned(file, replace(old, head=path.current.model()))
        return Comparator(
            _HeadPolicy(head.weight, head.bias, path), file.identity(), _rounding([*heads, head], anchors)
        )

    def provenance() -> Provenance:
        return Provenance(old.identity(), new.identity(), "weights", ("numpy",))

    labels = class_labels(lambda: anchors.labels, path.names["classes"] or range(old.head.choices))
    return Update(
        path,
        anchors,
        rows,
        _Float64(_rounding(heads, anchors)),
        provenance,
        reference,
        Steps(monotone=True),
        labels=labels if anchors.has_labels else None,
        in_bfloat16=path.current.predict_in_bfloat16,
    )


def _rounding(heads: Sequence[Head], anchors: FeatureAnchors) -> AffineRounding:
    # No step's weight exceeds the larger of its two ends, but for rounding, which the 2 covers.
    weights = sum(np.abs(head.weight.astype(np.float64)) for head in heads)
    biases = np.abs(np.concatenate([head.bias.astype(np.float64) for head in heads]))
    reach = float(np.sum(weights, axis=1).max()) * anchors.largest + float(
        biases.max(where=biases < np.inf, initial=0)
    )
    return AffineRounding(sum(heads[0].weight.shape), 2 * reach)


def aligned(new: HeadFile, old: HeadFile) -> Head:
    """The candidate with its classes in the current head's order."""
    head, wanted = new.head, old.head
    if head.weight.shape != wanted.weight.shape:
        raise InputError(
            f"{new.name}: weight has shape {head.weight.shape}, but {wanted.weight.shape} in {old.name}. "
            "Both heads need the same features. To add classes, give each head its class names."
        )
    check_features(head, new.name, wanted, old.name)
    if not (head.classes and wanted.classes):
        return head
    names, wanted_names = list(map(str, head.classes)), list(map(str, wanted.classes))
    if names == wanted_names:
        return head
    if other := sorted(set(names) ^ set(wanted_names)):
        raise InputError(
            f"{new.name} and {old.name} differ in the classes {some(other)}. They need the same."
        )
    if len(head.bias) == 1:
        return Head(-head.weight, -head.bias, classes=wanted.classes, features=head.features)
    order = [names.index(name) for name in wanted_names]
    return Head(head.weight[order], head.bias[order], classes=wanted.classes, features=head.features)


def check_features(head: Head, name: str, wanted: Head, wanted_name: str) -> None:
    """Refuse two heads that take different features.

    Raises:
        InputError: They do.
    """
    named = head.features and wanted.features
    if head.weight.shape[1] != wanted.weight.shape[1] or (named and head.features != wanted.features):
        raise InputError(
            f"{name}: its features are not those of {wanted_name}, so equal weights would mean different "
            "things. Train the candidate on the current features."
        )


def check_anchors(anchors: FeatureAnchors, heads: Sequence[Head]) -> None:
    """Put named features in the heads' order.

    Raises:
        InputError: The anchors have other features.
    """
    width, names = heads[0].weight.shape[1], next((head.features for head in heads if head.features), None)
    if len(anchors) and anchors.width != width:
        listed = f" ({some(anchors.columns)})" if anchors.columns else ""
        raise InputError(
            f"{anchors.source}: anchors have {anchors.width} features{listed}, but the heads take {width}. "
            "Give one column for each feature; only id, label and tag may stand beside them."
        )
    if anchors.columns and isinstance(names, tuple):
        order = {name.casefold(): n for n, name in enumerate(anchors.columns)}
        if missing := [name for name in names if name.casefold() not in order]:
            raise InputError(f"{anchors.source}: no column is named {some(missing)}, which the heads take.")
        anchors.reorder([order[name.casefold()] for name in names])
