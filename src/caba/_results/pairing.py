"""Pair two models' results by identity. Nothing is dropped: whatever cannot be paired is an error.

Every fault is reported at once, with its count and a few examples.
"""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from caba._admission.contract import Contract
from caba._admission.evidence import Pairs
from caba._errors import InputError, counted
from caba._results.results import Results

_KEY = ["task", "metric", "item"]
_LABELS = ["content", "cluster", "slice"]
_EXAMPLES = 3


def pair(
    comparator: Results,
    candidate: Results,
    contract: Contract,
    against: Literal["baseline", "reference"] = "baseline",
) -> list[Pairs]:
    """The pairs of each task and metric, in order of name.

    Raises:
        InputError: Items are missing, duplicated, unscored or out of range, or differ between the two.
    """
    left, right = (_one_row_an_item(side.rows) for side in (comparator, candidate))
    faults = [fault for side in (comparator, candidate) for fault in _faults(side, contract)]
    if left.select(_KEY).equals(right.select(_KEY)):
        both = left.hstack(right.drop(_KEY).rename(lambda name: name + "_right"))
    else:
        # Duplicates would multiply in a join.
        left, right = (rows.unique(_KEY) if faults else rows for rows in (left, right))
        both = left.join(right, on=_KEY)
        for side, own, other, others in (
            (comparator, left, candidate, right),
            (candidate, right, comparator, left),
        ):
            if own.height != both.height:
                missing = own.join(others, on=_KEY, how="anti")
                fix = "Evaluate both models on the same items"
                faults += _fault(missing, f"of {side.name} missing from {other.name}", fix)
    for label in _LABELS:
        differing = both.filter(pl.col(label) != pl.col(label + "_right"))
        where = f"with one {label} in {comparator.name} and another in {candidate.name}"
        faults += _fault(differing, where, "The same id must mean the same item")
    both = both.with_columns(pl.coalesce(label, label + "_right") for label in _LABELS)
    for label in ("cluster", "slice"):
        if 0 < both[label].null_count() < both.height:
            lacking = both.filter(pl.col(label).is_null() & pl.col(label).is_not_null().any().over("task"))
            faults += _fault(
                lacking, f"with no {label}", f"Give a {label} to every item of the task, or to none"
            )
    if faults:
        raise InputError("\n".join(dict.fromkeys(faults)))

    lower = comparator.lower_is_better | candidate.lower_is_better
    parts = both.select(*_KEY, "score", "score_right", "cluster", "slice").partition_by(
        _KEY[:2], as_dict=True
    )
    return [
        Pairs(
            task=task,
            metric=metric or None,
            comparator=rows["score"].to_numpy(),
            candidate=rows["score_right"].to_numpy(),
            items=rows["item"],
            clusters=_labels(rows["cluster"]),
            slices=_labels(rows["slice"]),
            lower_is_better=(task, metric) in lower,
            against=against,
        )
        for (task, metric), rows in sorted(parts.items(), key=lambda part: part[0])
    ]


def _labels(column: pl.Series) -> NDArray[np.str_] | None:
    return None if column.null_count() else column.to_numpy().astype(np.str_)


def _one_row_an_item(rows: pl.DataFrame) -> pl.DataFrame:
    if rows["repeat"].null_count() == rows.height:
        return rows.drop("repeat")
    # Sorted, so that row order cannot change even the last bit of a mean.
    return rows.group_by(_KEY).agg(pl.col("score").sort().mean(), pl.col(*_LABELS, "line").min())


def _faults(results: Results, contract: Contract) -> Iterator[str]:
    rows, place = results.rows, f"in {results.name}"
    identity = [*_KEY, "repeat"]
    # Distinct hashes prove distinct rows, at a fraction of the cost.
    if rows.select(identity).hash_rows().n_unique() < rows.height:
        repeated = rows.filter(~pl.struct(identity).is_first_distinct())
        yield from _fault(
            repeated, f"duplicated {place}", "Keep one row an item, or number them in a repeat column"
        )
    if rows["repeat"].null_count() < rows.height:
        unsteady = rows.filter(pl.any_horizontal(pl.col(_LABELS).n_unique().over(_KEY) > 1))
        yield from _fault(
            unsteady, f"whose repeats differ in content, cluster or slice {place}", "Make them agree"
        )
    fix = "Score each as a number or as pass or fail; to leave one out would bias the result"
    yield from _fault(rows.filter(pl.col("score").is_null()), f"unscored {place}", fix)

    extremes = rows.group_by("task").agg(least=pl.col("score").min(), most=pl.col("score").max())
    beyond: dict[tuple[float, float], list[str]] = {}
    for task, least, most in extremes.drop_nulls().sort("task").iter_rows():
        if not (scale := contract.scale(task)).holds(np.array([least, most])):
            beyond.setdefault((scale.low, scale.high), []).append(task)
    for (low, high), tasks in beyond.items():
        outside = rows.filter(pl.col("task").is_in(tasks) & ~pl.col("score").is_between(low, high))
        fix = "Declare the possible range (--range) and a margin in its units, or choose another --metric"
        yield from _fault(outside, f"outside the range {low:g} to {high:g} {place}", fix, scores=True)


def _fault(rows: pl.DataFrame, what: str, fix: str, *, scores: bool = False) -> Sequence[str]:
    if rows.is_empty():
        return []
    items = rows.unique(["task", "item"], keep="first")
    examples = [
        f"{row['task']}{f' ({metric})' if (metric := row['metric']) else ''} {row['item'][:60]!r}"
        + (f" = {row['score']:.10g}" if scores else "")
        + (f" (line {row['line']})" if row["line"] else "")
        for row in items.sort("task", "line", "item").head(_EXAMPLES).iter_rows(named=True)
    ]
    rest = f" and {items.height - _EXAMPLES:,} more" if items.height > _EXAMPLES else ""
    return [f"{counted(items.height, 'item')} {what}: {', '.join(examples)}{rest}. {fix}."]
