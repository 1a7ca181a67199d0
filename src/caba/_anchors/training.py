"""Reading training data, under looser rules than anchors: extra fields, repeated ids, any layout."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from caba._anchors.feature_files import ARRAY_SUFFIXES, read_features
from caba._anchors.features import FeatureAnchors
from caba._anchors.limits import MOST_TEXT_BYTES, require_size
from caba._anchors.sets import JSON_SUFFIXES
from caba._anchors.texts import TextAnchors, json_lines, text_lines
from caba._errors import InputError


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
    if path.suffix.lower() == ".json" and isinstance(records := _document(path), list):
        return ((f"{path}, item {number}", record) for number, record in enumerate(records))
    read = (
        json_lines
        if path.suffix.lower() in JSON_SUFFIXES
        else text_lines
        if path.suffix.lower() == ".txt"
        else _rows
    )
    return ((f"{path}, line {line}", record) for line, record in read(path))


def _document(path: Path) -> object:
    """The file as one JSON value, or None: it may be JSON Lines, whose reader names any fault."""
    try:
        require_size(path, path.stat().st_size, MOST_TEXT_BYTES)
        return from_json(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError):
        return None


def _rows(path: Path) -> Iterator[tuple[int, object]]:
    from caba._anchors.feature_tables import open_table
    from caba._files.tables import LINE

    for batch in open_table(path).rows.collect_batches():
        for row in batch.iter_rows(named=True):
            yield row.pop(LINE), row
