"""A table's columns as raw inputs. Delimited text has no types, so each column's is found from its values."""

from pathlib import Path
from typing import Any

import polars as pl

from caba._anchors.feature_tables import MISSING, exported_index, open_table
from caba._anchors.inputs import UNNAMED
from caba._anchors.names import DESCRIPTIONS
from caba._files.tables import Table, collecting

_LEADING_ZERO = r"^0\d"


def table_columns(path: Path) -> dict[str, Any]:
    """Each column as an array or a list. A table with no header is one matrix.

    Raises:
        InputError: The table is malformed.
    """
    table = open_table(path)
    with collecting(path):
        frame = table.rows.collect()
        columns = {name: _values(frame[name], table) for name in table.columns}
    if index := exported_index(table):
        del columns[index]
        columns |= {} if table.find("id") else {"id": frame[index].to_list()}
    inputs = [name for name in columns if name.lower() not in DESCRIPTIONS]
    if len(inputs) > 1 and inputs == [str(n) for n in range(len(inputs))]:
        columns[UNNAMED] = pl.DataFrame({name: columns.pop(name) for name in inputs}).to_numpy()
    return columns


def _values(column: pl.Series, table: Table) -> Any:
    typeless = table.separator is not None or table.path.suffix.lower() == ".xlsx"
    if column.name.lower() in DESCRIPTIONS:
        return column.to_list()
    if typeless and (column.dtype == pl.String or column.dtype.is_float()):
        column = _typed(column, table)
    if column.dtype == pl.List and column.dtype.inner.is_numeric() and column.list.len().n_unique() == 1:  # type: ignore[attr-defined]
        column = column.list.to_array(column.list.len()[0])
    if column.dtype.is_decimal():
        column = column.cast(pl.Float64)
    values = column.to_numpy()
    return column.to_list() if values.dtype == object else values


def _typed(column: pl.Series, table: Table) -> pl.Series:
    """Numbers or truth values if every value is one. A code such as 007 stays text."""
    text = column.cast(pl.String).str.strip_chars().str.to_lowercase()
    present = ~text.fill_null("").is_in(MISSING)
    numbers = column.to_frame().select(table.number(column.name)).to_series()
    if text.is_in(["true", "false"]).fill_null(value=False).all():
        return text == "true"
    if numbers.filter(present).has_nulls() or text.str.contains(_LEADING_ZERO).any():
        # A space before every value came with the separator. An encoder would not know " north".
        spaced = table.separator and column.str.starts_with(" ").all()
        return column.str.strip_prefix(" ") if spaced else column
    whole = (text if table.separator else text.str.strip_suffix(".0")).cast(pl.Int64, strict=False)
    return numbers if whole.has_nulls() else whole
