"""Streaming a table of feature anchors into a temporary matrix on disk."""

import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from caba._anchors.feature_files import DESCRIPTIONS
from caba._anchors.features import FeatureAnchors
from caba._anchors.matrix import BLOCK_VALUES, FileMatrix
from caba._errors import InputError
from caba._files.tables import LINE, Table, scan_table

_EXPORTED_INDEX = ("(column 1)", "Unnamed: 0", "__index_level_0__")


def read_feature_table(path: Path) -> FeatureAnchors:
    """Every column but `id`, `label` and `tag` is a feature; one column of lists is the whole vector.

    Raises:
        InputError: The table is malformed, or a feature is not a finite number.
    """
    table = scan_table(path)
    index = next((name for name in _EXPORTED_INDEX if name in table.columns), None)
    described = {"id": table.find("id") or index, "tag": table.find("tag")}
    columns = [name for name in table.columns if name.lower() not in DESCRIPTIONS and name != index]
    if not columns:
        raise InputError(f"{path}: no column holds features. Add one column for each of the head's inputs.")
    vectors = len(columns) == 1 and table.rows.collect_schema()[columns[0]].is_nested()
    try:
        matrix = _spill(
            table, _vector_parts(table, columns[0]) if vectors else {c: table.number(c) for c in columns}
        )
        texts = {
            role: table.rows.select(
                pl.selectors.by_name(name).cast(pl.String).str.strip_chars(), LINE
            ).collect()
            for role, name in described.items()
            if name
        }
    except pl.exceptions.PolarsError as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"{path}: its rows cannot be read as features ({cause}). Export it again."
        ) from error
    if "id" in texts and (blank := texts["id"].filter(pl.nth(0).fill_null("") == "")).height:
        raise InputError(f"{path}, line {blank[LINE][0]}: the id is empty. Give every anchor one, or none.")
    ids, tags = (texts[role].to_series().to_list() if role in texts else None for role in ("id", "tag"))
    named = table.headed and not vectors
    return FeatureAnchors(matrix, str(path), ids=ids, tags=tags, columns=columns if named else None)


def _vector_parts(table: Table, column: str) -> dict[str, pl.Expr]:
    vector = pl.selectors.by_name(column).cast(pl.List(pl.Float64))
    width = table.rows.select(vector.list.len().max()).collect(engine="streaming").item() or 1
    return {f"{column}[{n}]": vector.list.get(n, null_on_oob=True) for n in range(width)}


def _spill(table: Table, features: dict[str, pl.Expr]) -> FileMatrix:
    numbers = table.rows.select(*(value.alias(str(n)) for n, value in enumerate(features.values())), LINE)
    stream = tempfile.TemporaryFile()  # noqa: SIM115 - The matrix closes it.
    height = 0
    try:
        for batch in numbers.collect_batches(chunk_size=max(1, BLOCK_VALUES // len(features))):
            values = batch.drop(LINE).to_numpy(order="c")
            if not np.isfinite(values).all():
                row, column = np.argwhere(~np.isfinite(values))[0].tolist()
                raise _not_a_number(table, batch[LINE][row], list(features)[column])
            stream.write(values.data)
            height += len(values)
    except BaseException:
        stream.close()
        raise
    stream.seek(0)
    return FileMatrix(stream, (height, len(features)), np.dtype(np.float64))


def _not_a_number(table: Table, line: int, column: str) -> InputError:
    value = table.rows.filter(pl.col(LINE) == line).collect().row(0, named=True).get(column)
    found = "is empty" if value is None else f"holds {str(value)[:40]!r}, not a finite number"
    return InputError(
        f"{table.path}, line {line}: column {column!r} {found}. Every column but id, label and tag is a "
        f"feature, with {table.decimal!r} as the decimal mark: mend the value or remove the column."
    )
