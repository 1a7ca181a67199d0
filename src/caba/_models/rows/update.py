"""Choosing the path between two models of one row an anchor."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from caba._errors import InputError, some
from caba._models.rows.blends import Blend, leaves
from caba._models.rows.classes import places, spread
from caba._models.rows.paths import GraftPath, LinePath, MixturePath, Outputs, RowPath, read_lessons, take
from caba._models.rows.reading import Reader, RowLayout
from caba._models.rows.sources import Source, inside
from caba._models.update import Comparator, Provenance, Settings, Stored, Update
from caba._progress import Progress
from caba._retention.allowance import MeasuredRounding
from caba._retention.labels import class_labels, plain_label
from caba._retention.scores import Indices

_VALUES_IN_A_BATCH = 1 << 18
_LEAST_FIRST_BATCH, _FIRST_BATCH = 128, 1024


def open_rows(old: Source, new: Source, anchors: Any, settings: Settings) -> Update:
    """Bind two loaded models to the anchors.

    Raises:
        InputError: They have no class in common, or not the path that was asked for.
    """
    kind = new.kind
    if settings.distil is not None:
        read_lessons(kind, settings.distil, anchors)
    path = _choose(old, new, _readers(old, new, anchors), settings)
    most = max(1, _VALUES_IN_A_BATCH // max(1, len(path.classes)))
    first = min(_FIRST_BATCH, kind.batch_size, max(_LEAST_FIRST_BATCH, len(anchors) // 8))
    layout = RowLayout(path.classes, first, most)

    def reference(model: Any, rows: Indices, progress: Progress) -> Comparator:
        if isinstance(model, Stored) and old.path == inside(model.folder):
            return Comparator(path.current, old.identity(), path.rounding)
        return compare_with(Source(kind, model, "reference", settings), anchors, path.classes, rows, progress)

    def provenance() -> Provenance:
        used = {name for leaf in (*leaves(old.model), *leaves(new.model)) for name in kind.libraries_of(leaf)}
        return Provenance(old.identity(), new.identity(), path.name, tuple(sorted(used)))

    labels = class_labels(lambda: anchors.labels, path.classes) if anchors.has_labels else None
    return Update(path, anchors, layout, path, provenance, reference, path.steps, labels=labels)


def compare_with(
    source: Source, anchors: Any, classes: Sequence[Any], rows: Indices, progress: Progress
) -> Comparator:
    """An older model's outputs on some of the anchors, in the order of these classes.

    Raises:
        InputError: It has a class that is not among them.
    """
    reader = Reader(source.kind, source.model, source.name, anchors)
    if gone := sorted(set(map(plain_label, reader.names or ())) - set(map(plain_label, classes))):
        raise InputError(
            f"{source.name}: this reference has other classes, {some(gone)}. Pin the anchors anew."
        )
    if reader.names is None and len(reader.classes) > len(classes):
        raise InputError(f"{source.name}: this reference has more classes. Pin the anchors anew.")
    columns = places(reader.names, classes) if reader.names else list(range(len(reader.classes)))
    logits = np.full((len(anchors), len(classes)), np.nan, order="F")
    logits[rows] = spread(reader.everything(progress, "Reference", rows), columns, len(classes), -np.inf)
    rounding = MeasuredRounding(max(reader.noise, source.kind.least_noise))
    return Comparator(Outputs(lambda wanted: take(logits, wanted)), source.identity(), rounding)


def _readers(old: Source, new: Source, anchors: Any) -> tuple[Reader, Reader]:
    before, after = (Reader(each.kind, each.model, each.name, anchors) for each in (old, new))
    if (before.names is None) != (after.names is None) and len(before.classes) == len(after.classes):
        # Only one names its classes, so position is all there is to go by.
        before.classes = after.classes = before.names or after.names or []
    if len(anchors) and set(map(plain_label, before.classes)).isdisjoint(map(plain_label, after.classes)):
        raise InputError(
            f"{new.name} has the classes {some(after.classes)}, and {old.name} {some(before.classes)}. "
            "Classes are matched by name: train both on the same names, not one on their numbers."
        )
    return before, after


def _choose(old: Source, new: Source, readers: tuple[Reader, Reader], settings: Settings) -> RowPath:
    kind = new.kind
    before, after = (set(map(plain_label, reader.classes)) for reader in readers)
    wanted, line = settings.path or kind.default_path, None
    plain = not isinstance(old.model, Blend) and not isinstance(new.model, Blend)
    if plain and before == after:
        line = readers[1].guarded(kind.line, old.model, new.model)
    if line and wanted in (None, kind.line_name):
        return LinePath(old, new, readers, settings, line)
    offered = {"graft": GraftPath} if after - before else {}
    paths: dict[str, type[RowPath]] = {**offered, "mixture": MixturePath, "whole": RowPath}
    if wanted and wanted not in paths:
        raise InputError(
            f"{old.name} and {new.name} have no path {wanted!r}. Leave the path out, or choose among "
            f"{some([kind.line_name] * bool(line) + list(paths), 4)}."
        )
    return paths[wanted or next(iter(paths))](old, new, readers, settings)
