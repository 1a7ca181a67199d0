"""Read results from a file, a folder or Python objects, choosing the reader by what is there."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from caba._errors import InputError, some
from caba._files.limits import MOST_RESULT_BYTES, require_size
from caba._files.tables import LINE, Table, collecting, scan_table
from caba._results import lm_eval
from caba._results.lerobot import read_lerobot
from caba._results.promptfoo import read_promptfoo
from caba._results.results import Results, Selection, as_score, merge, parse_json, read_text
from caba._results.table import read_table

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", ".jsonl", ".ndjson")


def read_results(source: Any, selection: Selection, *, name: str) -> Results:
    """Read any kind of results. `name` stands for the source in messages, if it is not a file.

    Raises:
        InputError: The source cannot be read as results.
    """
    if isinstance(source, Results):
        return source
    if isinstance(source, str | os.PathLike):
        with collecting(source):
            return _read_path(os.fspath(source), selection)
    if isinstance(source, Mapping):
        tasks = [task for task in source if selection.wants_task(str(task))]
        if not tasks:
            raise InputError(f"{name} holds no task to judge. It has {some(source) or 'none'}.")
        return merge(name, [_read_task(str(task), source[task], selection, name) for task in tasks])
    return _read_frame(source, selection, name)


def _read_path(text: str, selection: Selection) -> Results:
    file, mark, column = text.rpartition("::")
    path, chosen = (Path(file), column) if mark and not os.path.exists(text) else (Path(text), None)  # noqa: PTH110
    if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises on a name that is too long.
        raise InputError(f"{path}: no such file or folder. Check the path.")
    if path.is_file():
        require_size(path, path.stat().st_size, MOST_RESULT_BYTES)
    if path.suffix.lower() == ".json" and not path.is_dir():
        return _read_document(path, parse_json(read_text(path), path), chosen, selection)
    if chosen is not None:
        raise _no_columns(path, chosen)
    if path.is_dir():
        return _read_folder(path, selection)
    if path.suffix.lower() == ".eval":
        from caba._results.inspect_ai import read_archive

        return read_archive(path, selection)
    if lm_eval.SAMPLES.fullmatch(path.name):
        return lm_eval.read_samples(path, selection)
    table = scan_table(path)
    if table.find("doc_id") and table.find("resps"):
        return lm_eval.read_samples(path, selection)
    return read_table(table, selection)


def _no_columns(path: Path, column: str) -> InputError:
    return InputError(
        f"{path}: '::{column}' picks a column of a promptfoo file, and this is not one. Remove it."
    )


def _tool(document: Any) -> str | None:
    if not isinstance(document, dict):
        return None
    if isinstance(document.get("results"), dict) and isinstance(document["results"].get("results"), list):
        return "promptfoo"
    marks = {"eval": "Inspect", "per_task": "LeRobot", "per_episode": "LeRobot", "n-shot": "lm-eval"}
    return next((tool for key, tool in marks.items() if key in document), None)


def _read_document(path: Path, document: Any, column: str | None, selection: Selection) -> Results:
    tool = _tool(document)
    if tool == "promptfoo":
        return read_promptfoo(path, document, column, selection)
    if column is not None:
        raise _no_columns(path, column)
    if tool == "Inspect":
        from caba._results.inspect_ai import read_log

        return read_log(path, document, document.get("samples") or [], selection)
    if tool == "LeRobot":
        return read_lerobot(path, document, selection)
    if tool == "lm-eval":
        return lm_eval.read_run(path, selection)
    if isinstance(document, list):
        return _read_frame(document, selection, str(path))
    raise InputError(
        f"{path}: not the output of lm-eval, Inspect, promptfoo or LeRobot, nor a list of objects with task, "
        "item and score. Save the results in one of those forms."
    )


def _read_folder(folder: Path, selection: Selection) -> Results:
    """Read every file of results below a folder, which must hold one run of each task."""
    files = [f for f in sorted(folder.rglob("*")) if f.is_file() and not f.name.startswith((".", "~$"))]
    parts, summaries = [], []
    for file in files:
        if file.suffix.lower() == ".json":
            document = parse_json(read_text(file), file)
            if _tool(document) == "lm-eval":
                summaries.append(file)
            elif _tool(document) or isinstance(document, list):
                parts.append(_read_document(file, document, None, selection))
        elif file.suffix.lower() in (".eval", *TABLE_SUFFIXES):
            parts.append(_read_path(str(file), selection))
    if not parts:
        raise InputError(f"{folder} holds no per-item results. For lm-eval, run it with --log_samples.")
    results = merge(str(folder), parts)
    for summary in summaries:
        lm_eval.check_complete(summary, results, selection)
    return results


def _read_task(task: str, scores: Any, selection: Selection, name: str) -> Results:
    """One task's scores: by item, by position, or within other results."""
    if isinstance(scores, str | os.PathLike) or hasattr(scores, "columns"):
        results = read_results(scores, replace(selection, tasks=(task,)), name=name)
        if not results.tasks:
            raise InputError(f"{results.name} has no task {task!r}. Give the results that hold it.")
        return results
    if hasattr(scores, "items"):
        items, values = [str(item) for item, _ in scores.items()], [value for _, value in scores.items()]
    else:
        array = np.asarray(scores, dtype=None if hasattr(scores, "dtype") else object)
        if array.ndim != 1:
            raise InputError(
                f"{name}: the scores of {task!r} have shape {array.shape}. Give one for each item."
            )
        items, values = list(map(str, range(len(array)))), array.tolist()
    if not items:
        raise InputError(f"{name}: {task!r} has no scores. Evaluate it, or leave it out.")
    frame = pl.DataFrame(
        {"task": task, "item": items, "score": pl.Series(map(as_score, values), dtype=pl.Float64)}
    )
    return _read_frame(frame, replace(selection, tasks=()), name)


def _read_frame(source: Any, selection: Selection, name: str) -> Results:
    """A polars or pandas frame, or a list of rows."""
    try:
        if isinstance(source, pl.LazyFrame | pl.DataFrame):
            rows = source.lazy()
        elif hasattr(source, "columns"):
            # Through lists, since polars needs pyarrow to take pandas' own types.
            columns = source.astype(object).where(source.notna(), None).rename(columns=str).to_dict("list")
            rows = pl.LazyFrame(columns, strict=False)
        elif len(source) and all(isinstance(row, Mapping) for row in source):
            rows = pl.LazyFrame([dict(row) for row in source], infer_schema_length=None, strict=False)
        else:
            raise TypeError("its entries are not rows")
    except (TypeError, AttributeError, pl.exceptions.PolarsError) as error:
        raise InputError(
            f"{name} is not results ({error}). Give a path, a table with task, item and score, or scores by "
            "task, as in {'maths': [1, 0, 1]}."
        ) from error
    results = read_table(
        Table(Path(name), rows.with_row_index(LINE, offset=1).cast({LINE: pl.Int64})), selection
    )
    return replace(results, rows=results.rows.with_columns(line=pl.lit(None, pl.Int64)), sources=())
