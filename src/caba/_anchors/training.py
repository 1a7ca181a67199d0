"""Reading training data, under looser rules than anchors: extra fields, repeated ids, any layout."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from caba._anchors.feature_files import ARRAY_SUFFIXES, read_features
from caba._anchors.features import FeatureAnchors
from caba._anchors.input_files import columns_of, described, read_inputs
from caba._anchors.inputs import InputAnchors
from caba._anchors.names import DESCRIPTIONS
from caba._anchors.sets import JSON_SUFFIXES, AnchorSet, form_of
from caba._anchors.texts import TextAnchors
from caba._errors import InputError
from caba._files.records import json_records, text_lines

_TEXT_KEYS = ("messages", "conversations", "prompt", "text")


def holds_raw_inputs(data: Any, keys: Sequence[str] = ()) -> bool:
    """Whether rows suit neither a linear head nor a language model: they have categories, text or gaps.

    Columns named in `keys` do not count.
    """
    if isinstance(data, AnchorSet):
        return isinstance(data, InputAnchors)
    path = Path(data) if isinstance(data, str | os.PathLike) else None
    if path and path.suffix.lower() in (*ARRAY_SUFFIXES, ".txt"):
        return path.suffix.lower() == ".txt"
    if form_of(data) == "text":
        first = next((record for _, record in json_records(path)), None) if path else data[0]
        names = {str(key).lower(): v for key, v in first.items()} if isinstance(first, Mapping) else {}
        numbers = (isinstance(v, int | float) for name, v in names.items() if name not in DESCRIPTIONS)
        return any(numbers) and names.keys().isdisjoint(_TEXT_KEYS)
    if path:
        from caba._anchors import feature_tables  # polars is slow to import.

        return feature_tables.is_raw(feature_tables.open_table(path), keys)
    if not isinstance(data, Mapping) and not hasattr(data, "columns"):
        return False
    columns = training_inputs(data, keys).columns.values()
    return any(values.dtype.kind not in "fiub" or not np.isfinite(values).all() for values in columns)


def training_inputs(data: Any, keys: Sequence[str] = ()) -> InputAnchors:
    """Raw inputs, without their ids or the columns named in `keys`.

    Raises:
        InputError: They cannot be read.
    """
    if isinstance(data, AnchorSet):
        return read_inputs(data)
    (columns, source), left_out = columns_of(data), {"id", *map(str.casefold, keys)}
    return described({name: v for name, v in columns.items() if name.casefold() not in left_out}, source)


def training_features(
    data: Any, names: Sequence[str] | None = None, *, described: bool = False
) -> tuple[FeatureAnchors, Sequence[int] | None]:
    """The rows and, in a table, their line numbers. A table's features are `names`, or else its numbers.

    Raises:
        InputError: They cannot be read as a finite matrix.
    """
    if not isinstance(data, str | os.PathLike) or Path(data).suffix.lower() in ARRAY_SUFFIXES:
        return read_features(data), None
    from caba._anchors import feature_tables  # polars is slow to import.

    table = feature_tables.open_table(Path(data))
    columns = {name.casefold(): name for name in table.columns}
    named = [columns[name.casefold()] for name in names or () if name.casefold() in columns]
    chosen = named if names and len(named) == len(names) else feature_tables.numeric_columns(table)
    return feature_tables.table_features(table, chosen, described=described), feature_tables.lines_of(table)


def training_records(data: Any) -> Iterator[tuple[str, object]]:
    """Each record of text, with its place. A line of a `.txt` file is a record.

    Raises:
        InputError: The file cannot be read.
    """
    if isinstance(data, TextAnchors):
        return ((item.place, item.record()) for item in data.items)
    if not isinstance(data, str | os.PathLike):
        if (
            isinstance(data, FeatureAnchors | dict)
            or not isinstance(data, Iterable)
            or hasattr(data, "shape")
        ):
            raise InputError("The anchors are text. Give the training data as a file or a list of records.")
        return ((f"row {number}", record) for number, record in enumerate(data))
    path = Path(data)
    if path.suffix.lower() in ARRAY_SUFFIXES:
        raise InputError(f"{path}: this holds features, and the anchors are text. Give the training text.")
    if path.suffix.lower() in JSON_SUFFIXES:
        return json_records(path)
    read = text_lines if path.suffix.lower() == ".txt" else _rows
    return ((f"{path}, line {line}", record) for line, record in read(path))


def _rows(path: Path) -> Iterator[tuple[int, object]]:
    from caba._anchors.feature_tables import open_table
    from caba._files.tables import LINE

    for batch in open_table(path).rows.collect_batches():
        for row in batch.iter_rows(named=True):
            yield row.pop(LINE), row
