"""A batch of training data as it is split: what its rows hold, and how to copy some of them unaltered."""

import codecs
import json
import os
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caba._anchors.feature_files import read_features
from caba._anchors.input_files import columns_of
from caba._anchors.matrix import DAMAGE, FileMatrix, blocks, write_npy
from caba._anchors.sets import AnchorSet, form_of, read_anchors
from caba._anchors.texts import TextAnchors, text_anchor
from caba._anchors.training import holds_raw_inputs, training_inputs
from caba._errors import InputError
from caba._files.limits import MOST_TEXTS, too_many
from caba._files.records import json_array, json_lines

Mask = NDArray[np.bool_]
Copy = Callable[[Mask, Path], None]
_WHOLE_ARRAYS = ("columns", "classes", "feature_names")


def _not_a_file(_: Mask, target: Path) -> None:
    raise InputError(f"{target}: rows in memory have no format to be written in.")


@dataclass(frozen=True)
class Batch:
    """Rows to split.

    Attributes:
        content: What a model would see of them. Ids may repeat.
        fields: The names of their columns, arrays or keys.
        values: One field's value in each row.
        copy: Writes the marked rows to a file of the source's format.
        lines: Where each row starts in its file.
        features_of: For a table with columns that a gate would take for features, reads a part without them.
    """

    content: AnchorSet
    fields: Sequence[str]
    values: Callable[[str], Sequence[Any]]
    copy: Copy = _not_a_file
    lines: Sequence[int] | None = None
    features_of: Callable[[Path], AnchorSet] | None = None


def open_batch(data: Any, keys: Sequence[str]) -> Batch:
    """Read a file, or take rows in memory. Columns named in `keys` are not features.

    Raises:
        InputError: The rows could not serve as anchors, or their format cannot be written unaltered.
    """
    if not isinstance(data, str | os.PathLike):
        return _in_memory(data, keys)
    path = Path(data)
    if form_of(path) == "text":
        if (records := json_array(path)) is not None:
            return _records(records, keys, str(path), copy=partial(_copy_records, records))
        numbered = list(islice(json_lines(path), MOST_TEXTS + 1))
        lines = [line for line, _ in numbered]
        return _records(
            [record for _, record in numbered], keys, str(path), lines, partial(_copy_lines, path, lines)
        )
    if path.suffix.lower() == ".npy":
        return Batch(read_features(path), (), list, partial(_copy_array, path))
    if path.suffix.lower() == ".npz":
        content, arrays = read_features(path), _arrays(path)
        return Batch(content, list(arrays), partial(_cells, arrays), partial(_copy_arrays, arrays))
    return _table(path, keys)


def _cells(columns: Any, name: str) -> list[Any]:
    return list(np.asarray(columns[name], object).ravel())


def _in_memory(data: Any, keys: Sequence[str]) -> Batch:
    if isinstance(data, list | tuple) and form_of(data) == "text":
        return _records(data, keys, "data")
    if not isinstance(data, AnchorSet) and holds_raw_inputs(data, keys):
        columns = columns_of(data)[0]
        return Batch(training_inputs(data, keys), list(columns), partial(_cells, columns))
    if isinstance(data, Mapping):
        return Batch(read_features(data), list(data), partial(_cells, data))
    if hasattr(data, "columns") and not isinstance(data, AnchorSet):
        content = read_features(data[[name for name in data.columns if name not in keys]])
        return Batch(content, list(map(str, data.columns)), partial(_cells, data))
    return Batch(read_anchors(data), (), list)


def _records(
    records: Sequence[Any],
    keys: Sequence[str],
    source: str,
    lines: list[int] | None = None,
    copy: Copy = _not_a_file,
) -> Batch:
    if len(records) > MOST_TEXTS:
        raise too_many(source, MOST_TEXTS)
    content: AnchorSet
    if holds_raw_inputs(records):
        content = replace(training_inputs(records, keys), source=source)
    else:
        items = [
            text_anchor(record, n, f"{source}, line {lines[n]}" if lines else f"{source}[{n}]")
            for n, record in enumerate(records)
        ]
        content = TextAnchors(source, items)
    flat = [_flattened(record) for record in records]
    fields = list(dict.fromkeys(name for record in flat for name in record))
    return Batch(content, fields, lambda name: [r.get(name) for r in flat], copy, lines)


def _flattened(record: object, prefix: str = "") -> dict[str, Any]:
    """Nested keys as `outer.inner`."""
    flat: dict[str, Any] = {}
    for key, value in record.items() if isinstance(record, Mapping) else ():
        flat |= (
            _flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
        )
    return flat


def _table(path: Path, keys: Sequence[str]) -> Batch:
    import polars as pl

    from caba._anchors import feature_tables as tables
    from caba._files.tables import LINE

    if path.suffix.lower() == ".xlsx":
        raise InputError(
            f"{path}: a workbook cannot be split without losing its formulas. Save it as CSV UTF-8."
        )
    table = tables.open_table(path)
    columns = [
        name for name in tables.numeric_columns(table) if name.casefold() not in map(str.casefold, keys)
    ]
    if any(map(table.find, ("messages", "prompt"))):
        raise InputError(
            f"{path}: this table holds text, and text anchors are JSON Lines. Save it as .jsonl."
        )
    raw, lines = tables.is_raw(table, keys), tables.lines_of(table)
    content = training_inputs(path, keys) if raw else tables.table_features(table, columns, described=False)

    def copy_parquet(marked: Mask, target: Path) -> None:
        notes = {key: value for key, value in pl.read_parquet_metadata(path).items() if key != "ARROW:schema"}
        rows = pl.scan_parquet(path, glob=False).with_row_index(LINE, offset=1)
        wanted = pl.col(LINE).is_in(pl.Series(np.array(lines)[marked], dtype=pl.UInt32).implode())
        rows.filter(wanted).drop(LINE).sink_parquet(target, metadata=notes)

    def features_of(part: Path) -> AnchorSet:
        # A part too small to show its decimal mark still has the whole table's.
        return tables.table_features(
            replace(tables.open_table(part), path=Path(part.name), decimal=table.decimal), columns
        )

    return Batch(
        content,
        table.columns,
        lambda name: table.rows.select(pl.selectors.by_name(name)).collect().to_series().to_list(),
        copy_parquet if path.suffix.lower() == ".parquet" else partial(_copy_lines, path, lines),
        lines,
        features_of if not raw and len(columns) < len(tables.feature_columns(table)) else None,
    )


def _copy_lines(path: Path, starts: Sequence[int], marked: Mask, target: Path) -> None:
    """Copy all that precedes the first row, and each marked row through to the next row, byte for byte."""
    wanted, copying = dict(zip(starts, marked.tolist(), strict=True)), True
    # Latin-1 maps bytes to characters one to one.
    with (
        path.open(encoding="latin-1", newline="") as source,
        target.open("w", encoding="latin-1", newline="") as out,
    ):
        mark = codecs.BOM_UTF8.decode("latin-1")
        for number, line in enumerate(source, 1):
            if number == 1 and line.startswith(mark):
                out.write(mark)
                line = line.removeprefix(mark)
            if copying := wanted.get(number, copying):
                out.write(line)
        if isinstance(source.newlines, tuple) and "\r" in source.newlines:
            raise InputError(
                f"{path}: it mixes bare carriage returns with other line ends. Save it with one kind."
            )


def _copy_records(records: Sequence[Any], marked: Mask, target: Path) -> None:
    text = json.dumps(list(compress(records, marked)), ensure_ascii=False, indent=2)
    target.write_text(text + "\n", encoding="utf-8")


def _copy_array(path: Path, marked: Mask, target: Path) -> None:
    matrix = FileMatrix.from_npy(path.open("rb"))
    pieces = (block[marked[first : first + len(block)]] for first, block in blocks(matrix))
    with target.open("wb") as stream:
        write_npy(stream, pieces, (int(marked.sum()), matrix.shape[1]), matrix.dtype)


def _arrays(path: Path) -> dict[str, NDArray[Any]]:
    try:
        with np.load(path) as archive:
            arrays = dict(archive)
    except DAMAGE as error:
        raise InputError(
            f"{path}: an array cannot be read ({error}). Save strings with astype(str)."
        ) from error
    if other := [name for name, array in arrays.items() if not isinstance(array, np.ndarray)]:
        raise InputError(f"{path}: {other[0]!r} in it is not an array. Save it again with numpy.savez.")
    return arrays


def _copy_arrays(arrays: Mapping[str, NDArray[Any]], marked: Mask, target: Path) -> None:
    with zipfile.ZipFile(target, "w") as archive:
        for name, array in arrays.items():
            by_row = array.shape[:1] == marked.shape and name.lower() not in _WHOLE_ARRAYS
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as stream:
                np.lib.format.write_array(stream, array[marked] if by_row else array)
