"""Linear heads as a kind."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caba._anchors.feature_files import read_features
from caba._anchors.features import FeatureAnchors
from caba._files.manifest import json_digest
from caba._models.kind import ModelFiles
from caba._models.linear.files import SUFFIXES, HeadFile, head_bytes, head_in
from caba._models.linear.head import Head, affine_logits
from caba._models.linear.update import check_anchors, check_features, open_heads
from caba._models.rows.blends import RECIPE, Blend, leaves
from caba._models.rows.kind import RowKind
from caba._models.rows.sources import Source
from caba._models.update import Comparator, Settings, Update
from caba._progress import Progress
from caba._retention.scores import Indices


class Heads(RowKind):
    """Two heads with the same classes have their own path, with a proved allowance. Others are blended."""

    name = "head"
    description = "linear heads: .npz or .safetensors files, or caba.Head"
    takes_features = True
    libraries = ("numpy",)

    def recognises(self, model: Any) -> bool:
        if not isinstance(model, Path):
            return isinstance(model, Head)
        if model.is_dir():
            return bool(head_in(model))
        return model.suffix.lower() in SUFFIXES

    def read(self, path: Path) -> Head:
        return HeadFile.read(path, "model").head

    def save(self, model: Head, folder: Path) -> None:
        suffix = HeadFile.read(model, "model").suffix
        (folder / f"model{suffix}").write_bytes(head_bytes(model, suffix))

    def logits(self, model: Head, inputs: Any) -> NDArray[np.float64]:
        return affine_logits(model.weight, model.bias, [np.atleast_2d(np.asarray(inputs, np.float64))])

    def classes(self, model: Head) -> Any:
        return model.classes

    def read_anchors(self, source: Any) -> FeatureAnchors:
        return read_features(source)

    def open(self, current: Any, candidate: Any, anchors: FeatureAnchors, settings: Settings) -> Update:
        if settings.path in (None, self.line_name) and not (_is_blend(current) or _is_blend(candidate)):
            old, new = HeadFile.read(current, "current"), HeadFile.read(candidate, "candidate")
            if not _other_classes(old.head, new.head):
                return self._along_weights(old, new, anchors, settings)
        from caba._models.rows.update import open_rows

        start, end = (
            Source(self, current, "current", settings),
            Source(self, candidate, "candidate", settings),
        )
        heads = [*leaves(start.model), *leaves(end.model)]
        for head in heads:
            check_features(head, end.name, heads[0], start.name)
        check_anchors(anchors, heads)
        return open_rows(start, end, anchors, settings)

    def files(self, model: Any, settings: Settings) -> ModelFiles:
        source = Source(self, model, "model", settings)
        head = leaves(source.model)[0]
        return replace(source.files, representation=json_digest([head.weight.shape[1], head.features]))

    def bind(self, model: Any, anchors: FeatureAnchors) -> None:
        check_anchors(anchors, leaves(model))

    def _along_weights(
        self, old: HeadFile, new: HeadFile, anchors: FeatureAnchors, settings: Settings
    ) -> Update:
        update = open_heads(old, new, anchors)

        def reference(model: Any, rows: Indices, progress: Progress) -> Comparator:
            if not (_is_blend(model) or _other_classes(old.head, HeadFile.read(model, "reference").head)):
                return update.reference(model, rows, progress)
            from caba._models.rows.update import compare_with

            classes = [update.layout.choice(n) for n in range(old.head.choices)]
            return compare_with(Source(self, model, "reference", settings), anchors, classes, rows, progress)

        return replace(update, reference=reference)


def _is_blend(model: Any) -> bool:
    return not isinstance(model, Head) and (isinstance(model, Blend) or Path(model, RECIPE).is_file())


def _other_classes(old: Head, new: Head) -> bool:
    return bool(old.classes and new.classes and set(map(str, old.classes)) != set(map(str, new.classes)))
