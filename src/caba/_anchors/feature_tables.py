"""Streaming a table of feature anchors into a temporary matrix on disk."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from caba._anchors.features import FeatureAnchors
from caba._anchors.matrix import BLOCK_VALUES, FileMatrix
from caba._anchors.names import DESCRIPTIONS, KEPT_DESCRIPTIONS
from caba._errors import InputError
from caba._files.limits import MOST_ROWS, too_many
from caba._files.tables import LINE, Table, collecting, scan_table

_EXPORTED_INDEX = ("(column 1)", "Unnamed: 0", "__index_level_0__")
_SAMPLE_ROWS = 100
_LARGEST_SPREADSHEET = 64 << 20
_TOTAL = re.compile(r"((grand )?totals?|sum):?", re.IGNORECASE)
MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "none"]
"""What spreadsheets, R and pandas write for a missing number."""


def read_feature_table(path: Path) -> FeatureAnchors:
    """Every column that is not a description is a feature; one column of lists is the whole vector.

    Raises:
        InputError: The table is malformed, or a feature is not a finite number.
    """
    table = open_table(path)
    return table_features(table, feature_columns(table))


def open_table(path: Path) -> Table:
    """Open a table whose every row is an input.

    Raises:
        InputError: It is too large or malformed, or ends in a row of totals.
    """
    table = scan_table(path)
    if path.stat().st_size <= _LARGEST_SPREADSHEET and (table.separator or path.suffix.lower() == ".xlsx"):
        with collecting(path):
            _require_no_totals(table)
    return table


def _require_no_totals(table: Table) -> None:
    """The word alone may be a real value, so the row must also hold a column's sum."""
    *cells, line = table.rows.tail(1).collect().row(0)
    if not any(_TOTAL.fullmatch(str(cell).strip()) for cell in cells):
        return
    for column in table.rows.select(table.number(name) for name in table.columns).collect():
        if len(column) > 2 and column[-1] and math.isclose(column[-1], column[:-1].sum(), rel_tol=1e-3):
            raise InputError(
                f"{table.path}, line {line}: this row holds totals, and is not an input. Remove it."
            )


def feature_columns(table: Table) -> list[str]:
    """The columns that do not describe a row."""
    index = exported_index(table)
    return [name for name in table.columns if name.lower() not in DESCRIPTIONS and name != index]


def numeric_columns(table: Table) -> list[str]:
    """The features of a training table, which may hold notes, dates and paths too.

    A column that is mostly numbers counts, so that a bad value in it is reported.
    """
    columns, schema = feature_columns(table), table.rows.collect_schema()
    vectors = [
        name
        for name in columns
        if isinstance(kind := schema[name], pl.List | pl.Array) and kind.inner.is_numeric()
    ]
    if len(vectors) == 1:
        return vectors
    if not columns:
        return []
    shares = (table.number(name).is_not_null().mean().alias(name) for name in columns)
    return [
        column.name for column in table.rows.head(_SAMPLE_ROWS).select(shares).collect() if column[0] > 0.5
    ]


def is_raw(table: Table, keys: Sequence[str]) -> bool:
    """Whether, apart from `keys`, it holds mostly text and categories, or numbers with gaps."""
    left_out = set(map(str.casefold, keys))
    inputs, numbers = (
        [name for name in columns if name.casefold() not in left_out]
        for columns in (feature_columns(table), numeric_columns(table))
    )
    if not inputs or is_vector(table, numbers):
        return False
    if 2 * len(numbers) <= len(inputs):
        return True
    cells = pl.selectors.by_name(numbers).cast(pl.String).str.strip_chars().str.to_lowercase()
    gaps = pl.any_horizontal(cells.fill_null("").is_in(MISSING)).any()
    return bool(table.rows.select(gaps).collect(engine="streaming").item())


def table_features(table: Table, columns: Sequence[str], *, described: bool = True) -> FeatureAnchors:
    """These columns as anchors, and if `described` their ids, labels, tags and tasks.

    Raises:
        InputError: A feature is not a finite number, or an id is empty or repeats.
    """
    path = table.path
    if not columns:
        raise InputError(f"{path}: no column holds features. Add one column for each of the head's inputs.")
    vectors = is_vector(table, columns)
    with collecting(path):
        parts = _vector_parts(table, columns[0]) if vectors else {c: table.number(c) for c in columns}
        matrix = FileMatrix.from_blocks(_numbers(table, parts), len(parts), np.dtype(np.float64))
        texts = _descriptions(table) if described else {}
    return FeatureAnchors(
        matrix,
        str(path),
        ids=texts.get("id"),
        tags=texts.get("tag"),
        labels=texts.get("label"),
        tasks=texts.get("task"),
        columns=columns if table.headed and not vectors else None,
    )


def is_vector(table: Table, columns: Sequence[str]) -> bool:
    """Whether the features are one column of lists."""
    return len(columns) == 1 and table.rows.collect_schema()[columns[0]].is_nested()


def exported_index(table: Table) -> str | None:
    """The column of row numbers that a data frame wrote, if there is one."""
    return next((name for name in _EXPORTED_INDEX if name in table.columns), None)


def _descriptions(table: Table) -> dict[str, list[str]]:
    names = {role: table.find(role) for role in KEPT_DESCRIPTIONS} | {
        "id": table.find("id") or exported_index(table)
    }
    schema = table.rows.collect_schema()
    texts = {
        role: pl.selectors.by_name(name).cast(pl.String).str.strip_chars()
        for role, name in names.items()
        if name and not (role == "label" and schema[name].is_nested())
    }
    if not texts:
        return {}
    frame = table.rows.select(LINE, **texts).collect()
    if "id" in texts and (blank := frame.filter(pl.col("id").fill_null("") == "")).height:
        raise InputError(
            f"{table.path}, line {blank[LINE][0]}: the id is empty. Give every anchor one, or none."
        )
    return {role: frame[role].to_list() for role in texts}


def _vector_parts(table: Table, column: str) -> dict[str, pl.Expr]:
    vector = pl.selectors.by_name(column).cast(pl.List(pl.Float64))
    width = table.rows.select(vector.list.len().max()).collect(engine="streaming").item() or 1
    return {f"{column}[{n}]": vector.list.get(n, null_on_oob=True) for n in range(width)}


def _numbers(table: Table, features: dict[str, pl.Expr]) -> Iterator[NDArray[np.float64]]:
    numbers = table.rows.select(*(value.alias(str(n)) for n, value in enumerate(features.values())), LINE)
    height = 0
    for batch in numbers.collect_batches(chunk_size=max(1, BLOCK_VALUES // len(features))):
        values = batch.drop(LINE).to_numpy(order="c")
        if not np.isfinite(values).all():
            row, column = np.argwhere(~np.isfinite(values))[0].tolist()
            raise _not_a_number(table, batch[LINE][row], list(features)[column])
        if (height := height + len(values)) > MOST_ROWS:
            raise too_many(table.path, MOST_ROWS)
        yield values


def _not_a_number(table: Table, line: int, column: str) -> InputError:
    value = table.rows.filter(pl.col(LINE) == line).collect().row(0, named=True).get(column)
    found = "is empty" if value is None else f"holds {str(value)[:40]!r}, not a finite number"
    return InputError(
        f"{table.path}, line {line}: column {column!r} {found}. Every column but {', '.join(DESCRIPTIONS)} "
        f"is a feature, with {table.decimal!r} as the decimal mark: mend the value or remove the column."
    )


def lines_of(table: Table) -> list[int]:
    """The line on which each row starts or, in Parquet, its number from 1."""
    return table.rows.select(LINE).collect(engine="streaming").to_series().to_list()
