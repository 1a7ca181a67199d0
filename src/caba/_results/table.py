"""Results in a table, with `task`, `item` and `score` columns."""

import polars as pl

from caba._errors import InputError, some
from caba._files.tables import LINE, Table
from caba._results.results import COLUMNS, WORDS, Results, Selection


def read_table(table: Table, selection: Selection) -> Results:
    """Read a table's scores. Selected metrics name its score columns, or values of its `metric` column.

    Raises:
        InputError: A column is missing, or a row has no task or item.
    """
    long = table.find("metric")
    scores = {"": "score"} if long or not selection.metrics else {name: name for name in selection.metrics}
    needed = {"task": "task", "item": "id" if table.find("id") and not table.find("item") else "item"}
    needed |= {
        role: name for role, name in (("cluster", selection.cluster), ("slice", selection.slice)) if name
    }
    if absent := [name for name in (*needed.values(), *scores.values()) if not table.find(name)]:
        raise InputError(
            f"{table.path} has no column {some(absent)}; its columns are {some(table.columns, 10)}. Results "
            "need a header with task, item and score (or another score column, named by --metric)."
        )
    optional = {
        "metric": "metric",
        "repeat": "repeat",
        "content": "item_hash",
        "cluster": "cluster",
        "slice": "slice",
    }
    labels = {role: _label(table, table.find(name)) for role, name in (optional | needed).items()}
    frames = [
        table.rows.select(
            **(labels if long else labels | {"metric": pl.lit(metric)}),
            score=_score(table, table.find(column) or column),
            line=LINE,
        )
        for metric, column in scores.items()
    ]
    rows = pl.concat(frames).with_columns(pl.col("metric").fill_null("")).select(*COLUMNS).collect()
    if (unnamed := rows.filter(pl.col("task").is_null() | pl.col("item").is_null())["line"].unique()).len():
        raise InputError(
            f"{table.path}: no task or no item in {len(unnamed):,} of its rows, on lines "
            f"{some(unnamed.sort())}. Fill them in, or remove rows that are not results, such as totals."
        )
    if selection.tasks:
        rows = rows.filter(pl.col("task").is_in(selection.tasks))
    if long and selection.metrics:
        chosen = rows.filter(pl.col("metric").is_in(selection.metrics))
        if lacking := sorted(set(rows["task"].unique()) - set(chosen["task"].unique())):
            raise InputError(
                f"{table.path}: {some(lacking)} has no metric {some(selection.metrics)} (--metric)."
            )
        rows = chosen
    source = {
        "path": str(table.path),
        "format": "table",
        "separator": table.separator,
        "decimal": table.decimal,
    }
    return Results(str(table.path), rows, sources=(source,))


def _label(table: Table, column: str | None) -> pl.Expr:
    """A column as text, null where it is blank."""
    if column is None:
        return pl.lit(None, pl.String)
    values, kind = pl.col(column), table.rows.collect_schema()[column]
    if kind.is_nested() or kind in (pl.Binary, pl.Object):
        raise InputError(f"{table.path}: the column {column!r} holds {kind}. It must hold text or numbers.")
    if kind.is_float():
        # A spreadsheet's 7.0 is the 7 of a text file.
        return values.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    # macOS writes é as two characters.
    text = values.cast(pl.String).str.strip_chars().str.normalize("NFC")
    return pl.when(text != "").then(text)


def _score(table: Table, column: str) -> pl.Expr:
    score, kind = table.number(column), table.rows.collect_schema()[column]
    if kind in (pl.String, pl.Categorical, pl.Enum):
        # Only what is not a number is looked up.
        words = pl.when(score.is_null()).then(pl.selectors.by_name(column).as_expr().cast(pl.String))
        score = score.fill_null(
            words.str.strip_chars().str.to_lowercase().replace_strict(WORDS, default=None)
        )
    return pl.when(score.is_finite()).then(score)
