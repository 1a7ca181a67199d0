"""Reading raw inputs from arrays, lists, data frames and files."""

import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caba._anchors.features import FeatureAnchors
from caba._anchors.inputs import UNNAMED, InputAnchors, objects
from caba._anchors.matrix import DAMAGE
from caba._anchors.names import DESCRIPTIONS
from caba._errors import InputError, unreadable
from caba._files.limits import MOST_FEATURE_BYTES, MOST_TEXT_BYTES, MOST_TEXTS, require_size, too_many
from caba._files.records import json_records, text_lines

_MATRIX_NAMES = ("features", "inputs", "x")


def read_inputs(anchors: Any) -> InputAnchors:
    """Read a file, or take an array, a list of strings or records, a data frame, or a mapping of arrays.

    Columns named id, label, tag and task describe a row, and the others are its input.

    Raises:
        InputError: They cannot be read.
    """
    if isinstance(anchors, InputAnchors):
        return anchors
    if isinstance(anchors, FeatureAnchors):
        matrix = np.concatenate([np.empty((0, anchors.width), anchors.exact_type), *anchors.stored()])
        columns = dict(zip(anchors.columns, matrix.T, strict=True)) if anchors.columns else {UNNAMED: matrix}
        return InputAnchors(anchors.source, columns, anchors.ids, anchors.tags, anchors.labels, anchors.tasks)
    return described(*columns_of(anchors))


def columns_of(data: Any) -> tuple[Mapping[str, Any], str]:
    """A file's or an object's columns, unchecked, and its name for messages.

    Raises:
        InputError: The file cannot be read.
    """
    source = "anchors"
    if isinstance(data, str | os.PathLike):
        data, source = _from_file(Path(data)), str(data)
    if isinstance(data, Iterator):
        data = list(data)
    if isinstance(data, list | tuple) and data and all(isinstance(row, Mapping) for row in data):
        names = dict.fromkeys(name for row in data for name in row)
        data = {name: [row.get(name) for row in data] for name in names}
    if isinstance(data, Mapping):
        return _renamed(data), source
    if hasattr(data, "columns") and list(data.columns) != list(range(len(data.columns))):
        return {str(name): data[name] for name in data.columns}, source
    return {UNNAMED: data}, source


def described(columns: Mapping[str, Any], source: str) -> InputAnchors:
    """Anchors from columns, some of which may describe them.

    Raises:
        InputError: A column is not an array, an id is empty, or there is nothing but descriptions.
    """
    arrays = {name: _column(values, name, source) for name, values in columns.items()}
    inputs = {name: values for name, values in arrays.items() if name.lower() not in DESCRIPTIONS}
    texts = {
        name.lower(): [
            None if cell is None or cell != cell else str(cell).strip() or None for cell in v.tolist()
        ]
        for name, v in arrays.items()
        if name not in inputs and v.ndim == 1
    }
    if not inputs:
        raise InputError(
            f"{source}: no column holds inputs. Every column but {', '.join(DESCRIPTIONS)} does."
        )
    ids: Any = texts.get("id")
    if ids and None in ids:
        raise InputError(f"{source}: row {ids.index(None)} has an empty id. Give every anchor one, or none.")
    return InputAnchors(source, inputs, ids, texts.get("tag"), texts.get("label"), texts.get("task"))


def _renamed(arrays: Mapping[Any, Any]) -> dict[str, Any]:
    """As in an archive of features: `y` beside `X` is the label, and `columns` names the features."""
    named = {str(name): values for name, values in arrays.items()}
    matrix = next((name for name in named if name.lower() in _MATRIX_NAMES), None)
    usual = {*DESCRIPTIONS, "labels", "y", "columns"}
    if matrix is None or any(name.lower() not in usual for name in named if name != matrix):
        return named
    if matrix.lower() == "x" and np.ndim(named[matrix]) == 1 and "y" in named:
        return named  # Two coordinates.
    values, names = named.pop(matrix), named.pop("columns", None)
    if names is not None and np.shape(values)[1:] != np.shape(names):
        raise InputError("'columns' must name each feature once. Mend or remove that array.")
    columns = {UNNAMED: values} if names is None else dict(zip(names, np.transpose(values), strict=True))
    return columns | {"label" if n.lower() in {"labels", "y"} else n: v for n, v in named.items()}


def _column(values: Any, name: str, source: str) -> NDArray[Any]:
    """A private copy, since the caller may go on to change theirs."""
    if isinstance(values, list | tuple) and any(isinstance(cell, str | bytes | Mapping) for cell in values):
        return _tidied(values)
    if hasattr(values, "toarray"):
        require_size(source, values.shape[0] * values.shape[1] * values.dtype.itemsize, MOST_TEXT_BYTES)
        values = values.toarray()
    try:
        array = np.array(values.detach().cpu().numpy() if hasattr(values, "detach") else values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"{source}: {name or 'it'} is not an array ({error}). Give one input a row."
        ) from error
    if not array.ndim:
        raise InputError(f"{source}: found a {type(values).__name__}. Give a file, or one input a row.")
    if array.dtype.kind in "OUST":
        return _tidied(array.tolist()) if array.ndim == 1 else array.astype(object)
    return array


def _tidied(cells: Sequence[Any]) -> NDArray[Any]:
    """Every library's missing value as None or, among numbers, as NaN."""
    if all(type(cell) is str for cell in cells):
        return objects(cells)
    missing = ("NoneType", "NAType", "NaTType")
    cells = [None if type(c).__name__ in missing or (isinstance(c, float) and c != c) else c for c in cells]
    if all(isinstance(cell, int | float | np.number | None) for cell in cells):
        return np.array([np.nan if cell is None else cell for cell in cells])
    return objects(cells)


def _from_file(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix in (".txt", ".jsonl", ".ndjson", ".json"):
        lines = text_lines(path) if suffix == ".txt" else json_records(path)
        rows = [row for _, row in islice(lines, MOST_TEXTS + 1)]
        if len(rows) > MOST_TEXTS:
            raise too_many(path, MOST_TEXTS)
        return [row.rstrip("\r\n") for row in rows] if suffix == ".txt" else rows
    if suffix in (".npy", ".npz"):
        return read_arrays(path)
    from caba._anchors.input_tables import table_columns  # polars is slow to import.

    return table_columns(path)


def read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    """The arrays of an `.npz` file by name, or the one of an `.npy` file. A pickle is never opened.

    Raises:
        InputError: The file is missing, damaged or too large.
    """
    try:
        with path.open("rb") as stream:
            require_size(path, path.stat().st_size, MOST_FEATURE_BYTES)
            if path.suffix.lower() == ".npy":
                return {UNNAMED: np.lib.format.read_array(stream)}
            with zipfile.ZipFile(stream) as archive:
                require_size(path, sum(each.file_size for each in archive.infolist()), MOST_FEATURE_BYTES)
                return {
                    name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
                    for name in archive.namelist()
                }
    except OSError as error:
        raise unreadable(path, error) from error
    except DAMAGE as error:
        raise InputError(
            f"{path}: not a whole {path.suffix} file of numbers and strings ({error}). Save it again, "
            "with any strings as astype(str)."
        ) from error
