"""Telling which model each of the user's results belongs to. A guess could swap two, so there is none."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from caba._errors import InputError, some
from caba._files.tables import Table, scan_table
from caba._receipts.parts import Task
from caba._results.reading import TABLE_SUFFIXES, read_results
from caba._results.results import Results, Selection, merge
from caba._results.table import read_table


def by_model(sources: Sequence[Any], names: Mapping[str, str], example: str) -> dict[str, list[Any]]:
    """Each model's sources. `names` maps every name that a model goes by, in lower case, to its own.

    Raises:
        InputError: It is not clear whose a source is.
    """
    found = defaultdict(list)
    for label, own, place in (labelled for source in sources for labelled in _labelled(source, names)):
        if label.lower() not in names:
            raise InputError(
                f"{place}: it is not clear which model {label!r} is. Name each one, as in: {example}. "
                "Or name the files so, or give one table with a model column."
            )
        found[names[label.lower()]].append(own)
    return dict(found)


def _labelled(source: Any, names: Mapping[str, str]) -> Iterator[tuple[str, Any, str]]:
    if isinstance(source, Mapping):
        yield from ((str(label), value, "results") for label, value in source.items())
        return
    if not isinstance(source, str | os.PathLike):
        raise InputError("Give results as paths, or as a mapping from each model's name to its results.")
    text = os.fspath(source)
    if not os.path.exists(text):  # noqa: PTH110 - Path.exists raises on a name that is too long.
        label, equals, rest = text.partition("=")
        if not equals:
            raise InputError(f"{text}: no such file or folder. Check the path.")
        yield label, rest, rest
        return
    path = Path(text)
    table = scan_table(path) if path.is_file() and path.suffix.lower() in TABLE_SUFFIXES else None
    if table and (column := table.find("model")):
        models = pl.selectors.by_name(column).as_expr().cast(pl.String).str.strip_chars().fill_null("")
        labels = sorted(table.rows.select(models.unique()).collect().to_series())
        # A column that only says what the evaluator called the model yields to the file's name.
        if len(labels) > 1 or labels[0].lower() in names or path.stem.lower() not in names:
            yield from (
                (label, replace(table, rows=table.rows.filter(models == label)), text) for label in labels
            )
            return
    if path.is_dir() and path.name.lower() not in names:
        inside = sorted(child for child in path.iterdir() if not child.name.startswith("."))
        if any(child.stem.lower() in names for child in inside):
            yield from (labelled for child in inside for labelled in _labelled(child, names))
            return
    yield path.stem, path, text


def read_model(name: str, sources: Sequence[Any], tasks: Mapping[str, Task]) -> Results:
    """One model's results, each task read as its settings say. Other tasks stay in where they can be read.

    Raises:
        InputError: They cannot be read.
    """
    ways: dict[Selection, list[str]] = defaultdict(list)
    for task, own in tasks.items():
        ways[
            Selection(metrics=(own.metric,) if own.metric else (), cluster=own.cluster, slice=own.slice_by)
        ].append(task)
    if not ways:
        return merge(name, [_read(source, Selection(), name) for source in sources])
    if len(ways) == 1:
        with suppress(InputError):  # Another task may lack the metric. A real fault is found again below.
            return merge(name, [_read(source, next(iter(ways)), name) for source in sources])
    return merge(
        name,
        [part for way, own in ways.items() for part in _parts(name, sources, replace(way, tasks=tuple(own)))],
    )


def _parts(name: str, sources: Sequence[Any], selection: Selection) -> list[Results]:
    """A source that holds other tasks need not have the columns that these do."""
    parts, faults = [], []
    for source in sources:
        try:
            parts.append(_read(source, selection, name))
        except InputError as error:
            faults.append(error)
    if faults and not set(selection.tasks) <= {task for part in parts for task in part.tasks}:
        raise faults[0]
    return parts


def _read(source: Any, selection: Selection, name: str) -> Results:
    return (
        read_table(source, selection)
        if isinstance(source, Table)
        else read_results(source, selection, name=name)
    )


def require_models(found: Mapping[str, Any], wanted: Mapping[str, Sequence[str]]) -> None:
    """Refuse a missing comparator: to use another in its place would let losses add up.

    Raises:
        InputError: A model has no results.
    """
    if missing := [name for name in wanted if name not in found]:
        raise InputError(
            "\n".join(
                f"There are no results of {name}, which must be evaluated on {some(wanted[name], 5)}. Get "
                f"it with caba export DIR --model {name}, and give its results as {name}=FILE."
                for name in missing
            )
        )
