"""Operations on sets of anchors, of any form. None of them changes its input."""

import hashlib
import json
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from caba._anchors.feature_files import read_features
from caba._anchors.features import FeatureAnchors
from caba._anchors.input_files import read_inputs
from caba._anchors.inputs import SUFFIX, InputAnchors, joined_inputs, member
from caba._anchors.matrix import BLOCK_VALUES, FileMatrix, Matrix, write_npy
from caba._anchors.names import DESCRIPTIONS, require_distinct
from caba._anchors.quantised import CODES, Origins, codes_of
from caba._anchors.texts import TextAnchors, read_texts
from caba._errors import InputError, some
from caba._files.records import json_records

AnchorSet = FeatureAnchors | TextAnchors | InputAnchors
Form = Literal["features", "text", "inputs"]
Same = TypeVar("Same", bound=AnchorSet)
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


def read_anchors(anchors: Any, form: Form | None = None) -> AnchorSet:
    """Read a file or an object as anchors of this form, by default the form that it looks like.

    Raises:
        InputError: It cannot be read, or is a set of another form.
    """
    if form and isinstance(anchors, AnchorSet) and form_of(anchors) != form:
        raise InputError(
            f"{anchors.source}: these anchors are {form_of(anchors)}, but the model takes {form}."
        )
    if isinstance(anchors, Iterator):
        anchors = list(anchors)
    form = form or form_of(anchors)
    if form == "inputs":
        return read_inputs(anchors)
    return read_texts(anchors) if form == "text" else read_features(anchors)


def read_saved(path: Path) -> AnchorSet:
    """Read what `save` wrote."""
    if path.suffix == SUFFIX:
        return InputAnchors.load(path)
    return read_texts(path) if path.suffix == ".jsonl" else read_features(path)


def form_of(anchors: Any) -> Form:
    """Text is JSON Lines or a list, unless the first record holds only numbers beside its descriptions."""
    if isinstance(anchors, InputAnchors):
        return "inputs"
    if isinstance(anchors, str | os.PathLike):
        if Path(anchors).suffix.lower() not in JSON_SUFFIXES:
            return "features"
        anchors = [record for _, record in islice(json_records(Path(anchors)), 1)] or [""]
    if not isinstance(anchors, list | tuple) or not anchors:
        return "text" if isinstance(anchors, TextAnchors) else "features"
    if not isinstance(first := anchors[0], Mapping):
        return "text" if isinstance(first, str) else "features"
    values = [value for key, value in first.items() if str(key).lower() not in DESCRIPTIONS]
    cells = [value[0] if isinstance(value, list) and value else value for value in values]
    return "features" if cells and all(isinstance(cell, int | float) for cell in cells) else "text"


def content_digests(anchors: AnchorSet) -> list[str]:
    """One SHA-256 an anchor, of its content alone. Features count as rounded to float32."""
    if isinstance(anchors, InputAnchors):
        return anchors.content_digests()
    if isinstance(anchors, TextAnchors):
        return [item.content_digest() for item in anchors.items]
    if anchors.origins:
        return list(anchors.origins.digests.astype(str).tolist())
    return [digest for block in anchors.stored() for digest in row_digests(block)]


def row_digests(block: NDArray[Any]) -> list[str]:
    """The content digest of each row of features."""
    with np.errstate(over="ignore"):
        rounded = np.ascontiguousarray(block, "<f4") + np.float32(0)  # Adding zero turns −0 into 0.
    return [hashlib.sha256(row.data).hexdigest() for row in rounded]


def subset(anchors: Same, indices: Sequence[int] | NDArray[np.intp]) -> Same:
    """These anchors in this order, each with the id that it had."""
    chosen = np.asarray(indices, np.intp)
    if len(chosen) and not 0 <= chosen.min() <= chosen.max() < len(anchors):
        raise IndexError(f"{anchors.source} has {len(anchors)} anchors")

    def pick(values: Sequence[Any]) -> list[Any]:
        return [values[n] for n in chosen.tolist()]

    if isinstance(anchors, InputAnchors):
        return cast(Same, anchors.take(chosen))
    if isinstance(anchors, TextAnchors):
        return cast(Same, TextAnchors(anchors.source, pick(anchors.items)))
    part = FeatureAnchors(
        _matrix(anchors.stored(chosen), (len(chosen), anchors.width), anchors.exact_type),
        anchors.source,
        ids=pick(anchors.ids),
        tags=pick(anchors.tags),
        labels=pick(anchors.labels),
        tasks=pick(anchors.tasks),
        columns=anchors.columns,
        partly_named=anchors.partly_named,
        origins=anchors.origins and Origins(anchors.origins.digests[chosen], anchors.origins.errors[chosen]),
    )
    return cast(Same, part)


def tagged(anchors: Same, tag: str) -> Same:
    """The same anchors, with this tag on those that have none."""
    if isinstance(anchors, InputAnchors):
        return cast(Same, replace(anchors, own_tags=[own or tag for own in anchors.tags]))
    if isinstance(anchors, TextAnchors):
        items = [replace(item, tag=item.tag or tag) for item in anchors.items]
        return cast(Same, TextAnchors(anchors.source, items))
    return cast(Same, _joined_features([("", anchors)], anchors.source, tag))


def concatenate(parts: Sequence[tuple[str, AnchorSet]], *, source: str = "anchors") -> AnchorSet:
    """One set of one or more, with each part's prefix put before its ids. Named features are matched by name.

    Raises:
        InputError: The parts differ in form or features, or ids repeat.
    """
    texts = [(prefix, part) for prefix, part in parts if isinstance(part, TextAnchors)]
    features = [(prefix, part) for prefix, part in parts if isinstance(part, FeatureAnchors)]
    inputs = [(prefix, part) for prefix, part in parts if isinstance(part, InputAnchors)]
    if len(found := [group[0][1] for group in (texts, features, inputs) if group]) > 1:
        one, other = found[:2]
        raise InputError(
            f"{one.source} holds {form_of(one)} and {other.source} {form_of(other)}. A model takes one kind."
        )
    if inputs:
        return joined_inputs([pair for pair in inputs if len(pair[1])] or inputs[:1], source)
    if features:
        return _joined_features([pair for pair in features if len(pair[1])] or features[:1], source)
    items = [replace(item, id=prefix + item.id) for prefix, part in texts for item in part.items]
    require_distinct([item.id for item in items], source)
    return TextAnchors(source, items)


def column_order(anchors: FeatureAnchors, like: FeatureAnchors) -> list[int] | slice:
    """Which of these anchors' columns line up with another set's.

    Raises:
        InputError: They have different features.
    """
    if anchors.columns and like.columns:
        order = {name.casefold(): n for n, name in enumerate(anchors.columns)}
        if other := sorted(set(order) ^ {name.casefold() for name in like.columns}):
            raise InputError(
                f"{anchors.source} and {like.source} differ in the columns {some(other)}. They need the same."
            )
        return [order[name.casefold()] for name in like.columns]
    if anchors.width != like.width:
        raise InputError(
            f"{anchors.source} has {anchors.width} features and {like.source} {like.width}. "
            "They need the same."
        )
    return slice(None)


def in_order_of(rows: Same, like: AnchorSet) -> Same:
    """Features with the same column names as another set, in its order. Anything else stays as it is."""
    if not (isinstance(rows, FeatureAnchors) and isinstance(like, FeatureAnchors)):
        return rows
    own, wanted = ([name.casefold() for name in each.columns or ()] for each in (rows, like))
    if own == wanted or sorted(own) != sorted(wanted):
        return cast(Same, rows)
    return cast(Same, _joined_features([("", subset(like, [])), ("", rows)], rows.source))


def save(anchors: AnchorSet, folder: Path) -> Path:
    """Write one file in a folder. Equal sets give equal bytes. The caller syncs it.

    Raises:
        InputError: Only some of the rows have named features, which no one file can say.
    """
    if isinstance(anchors, InputAnchors):
        return anchors.save(folder)
    if isinstance(anchors, TextAnchors):
        path = folder / "anchors.jsonl"
        with path.open("w", encoding="utf-8", newline="\n") as lines:
            # Keys keep their order, because a chat template shows tools as they are given.
            lines.writelines(json.dumps(item.record(), ensure_ascii=False) + "\n" for item in anchors.items)
        return path
    if anchors.partly_named:
        raise InputError(f"{anchors.source}: only some anchors have column names. Keep the sets apart.")
    ids = anchors.ids if anchors.has_ids else []
    texts: dict[str, Sequence[str | None]] = {
        "id": ids,
        "label": anchors.labels,
        "tag": anchors.tags,
        "task": anchors.tasks,
    }
    path = folder / "anchors.npz"
    with zipfile.ZipFile(path, "w") as archive:
        for name, (pieces, shape, dtype) in _numbers(anchors).items():
            with archive.open(member(f"{name}.npy"), "w", force_zip64=True) as stream:
                write_npy(stream, pieces, shape, np.dtype(dtype))
        for name, values in {**texts, "columns": anchors.columns or []}.items():
            if any(values):
                array = np.array([value or "" for value in values], "<U")
                with archive.open(member(f"{name}.npy"), "w", force_zip64=True) as stream:
                    write_npy(stream, [array], array.shape, array.dtype)
    return path


def _numbers(anchors: FeatureAnchors) -> dict[str, tuple[Iterable[NDArray[Any]], tuple[int, ...], str]]:
    shape, origins = (len(anchors), anchors.width), anchors.origins
    if origins is None:
        return {"features": (anchors.stored(), shape, anchors.exact_type)}
    if not all(np.array_equal(np.multiply(*codes_of(block)), block) for block in anchors.stored()):
        raise InputError(f"{anchors.source}: only some anchors are quantised. Keep the sets apart.")
    return {
        CODES: ((codes_of(block)[0] for block in anchors.stored()), shape, "i1"),
        "scale": ((codes_of(block)[1] for block in anchors.stored()), shape[:1], "<f4"),
        "error": ([origins.errors], shape[:1], "<f8"),
        "digest": ([origins.digests], shape[:1], "S64"),
    }


def _joined_origins(sets: Sequence[FeatureAnchors]) -> Origins | None:
    if not any(part.origins for part in sets):
        return None
    errors = [part.origins.errors if part.origins else np.zeros(len(part)) for part in sets]
    return Origins(
        np.array([d for part in sets for d in content_digests(part)], "S64"), np.concatenate(errors)
    )


def _matrix(pieces: Iterable[NDArray[Any]], shape: tuple[int, int], dtype: str) -> Matrix:
    if shape[0] * shape[1] > 8 * BLOCK_VALUES:
        return FileMatrix.from_blocks(pieces, shape[1], np.dtype(dtype))
    return np.concatenate([np.empty((0, shape[1]), dtype), *pieces])


def _joined_features(
    parts: Sequence[tuple[str, FeatureAnchors]], source: str, tag: str | None = None
) -> FeatureAnchors:
    sets = [part for _, part in parts]
    model = next((part for part in sets if part.columns), sets[0])
    orders = [column_order(part, model) for part in sets]
    pieces = (block[:, order] for part, order in zip(sets, orders, strict=True) for block in part.stored())
    return FeatureAnchors(
        _matrix(pieces, (sum(map(len, sets)), model.width), max(part.exact_type for part in sets)),
        source,
        ids=[prefix + name for prefix, part in parts for name in part.ids],
        tags=[own or tag for part in sets for own in part.tags],
        labels=[label for part in sets for label in part.labels],
        tasks=[task for part in sets for task in part.tasks],
        columns=model.columns,
        partly_named=bool(model.columns) and any(part.partly_named or not part.columns for part in sets),
        origins=_joined_origins(sets),
    )
