"""What every reader produces: one model's scores, a row for each item, metric and repeat.

Readers keep every row, scored or not. Whether the rows are fit to judge is left to the pairing.
"""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from caba._errors import InputError, some
from caba._files.limits import MOST_RESULT_BYTES
from caba._files.records import open_text

COLUMNS = {
    "task": pl.String,
    "metric": pl.String,  # Empty if the scores have no name.
    "item": pl.String,
    "repeat": pl.String,  # Repeats of one item are averaged into one pair.
    "score": pl.Float64,  # Null if unscored.
    "content": pl.String,  # A digest of the item, where the file has or allows one.
    "cluster": pl.String,
    "slice": pl.String,
    "line": pl.Int64,
}
WORDS = {
    **dict.fromkeys(["true", "pass", "passed", "yes", "success", "correct"], 1.0),
    **dict.fromkeys(["false", "fail", "failed", "no", "failure", "incorrect"], 0.0),
}


@dataclass(frozen=True, kw_only=True)
class Selection:
    """What to read.

    Attributes:
        tasks: Only these. Empty for all.
        metrics: Only these. Empty for each format's default.
        cluster: The field whose values mark dependent items.
        slice: The field whose values split each task.
    """

    tasks: tuple[str, ...] = ()
    metrics: tuple[str, ...] = ()
    cluster: str | None = None
    slice: str | None = None

    def wants_task(self, task: str) -> bool:
        return not self.tasks or task in self.tasks

    def wants_metric(self, metric: str) -> bool:
        """lm-eval's "acc,none" answers to that and to either part."""
        return any(name in self.metrics for name in (metric, *metric.split(",")))

    def groups(self, fields: Any) -> dict[str, str | None]:
        """An item's cluster and slice, from its own fields."""
        fields = fields if isinstance(fields, Mapping) else {}
        values = {"cluster": fields.get(self.cluster), "slice": fields.get(self.slice)}
        return {name: None if value is None else str(value) for name, value in values.items()}


@dataclass(frozen=True)
class Results:
    """One model's scores.

    Attributes:
        name: The file or argument, for messages.
        rows: With `COLUMNS`.
        lower_is_better: The (task, metric) pairs that the file itself marks so.
        notes: What the reader of a verdict should know.
        sources: Each file, its format, and how it was parsed.
    """

    name: str
    rows: pl.DataFrame
    lower_is_better: frozenset[tuple[str, str]] = frozenset()
    notes: tuple[str, ...] = ()
    sources: tuple[Mapping[str, Any], ...] = ()

    @property
    def tasks(self) -> set[str]:
        return set(self.rows["task"].unique())


def merge(name: str, parts: Sequence[Results]) -> Results:
    """Join the results of different tasks.

    Raises:
        InputError: Two parts hold the same task, so they are two runs.
    """
    homes: dict[str, str] = {}
    for part in parts:
        for task in sorted(part.tasks):
            if task in homes:
                raise InputError(
                    f"{name} holds more than one run of {task!r}: {homes[task]} and {part.name}. "
                    "Name the file of the run that you mean (for lm-eval, its results_*.json)."
                )
            homes[task] = part.name
    return Results(
        name,
        pl.concat([part.rows for part in parts]),
        frozenset().union(*(part.lower_is_better for part in parts)),
        tuple(dict.fromkeys(note for part in parts for note in part.notes)),
        tuple(source for part in parts for source in part.sources),
    )


def from_records(
    path: Path,
    tool: str,
    records: Iterable[Mapping[str, Any]],
    selection: Selection,
    *,
    default: str | None = None,
    notes: Sequence[str] = (),
) -> Results:
    """Build results from a tool's records, each with `scores` by metric and any other of `COLUMNS`.

    With no metric selected, `default` is read, or else every metric. A record that lacks one of its task's
    metrics is unscored.

    Raises:
        InputError: There are no records, or a task has none of the metrics.
    """
    with expecting(path, tool):
        rows = _rows(path, tool, records, selection, default)
    return Results(str(path), rows, notes=tuple(notes), sources=({"path": str(path), "format": tool},))


def _rows(
    path: Path, tool: str, records: Iterable[Mapping[str, Any]], selection: Selection, default: str | None
) -> pl.DataFrame:
    by_task: dict[str, list[Mapping[str, Any]]] = {}
    for record in records:
        if not isinstance(record["task"], str):
            raise TypeError("a task has no name")
        by_task.setdefault(record["task"], []).append(record)
    if not by_task:
        raise InputError(f"{path} holds no samples. Run {tool} again so that it logs each one.")
    frames = [pl.DataFrame(schema=COLUMNS)]
    for task in filter(selection.wants_task, by_task):
        own = by_task[task]
        found = sorted({metric for record in own for metric in record["scores"]})
        if not found:
            items = some(dict.fromkeys(record["item"] for record in own))
            raise InputError(
                f"{path}: none of the {len(own):,} samples of {task!r} has a score: {items}. Score them."
            )
        metrics = [
            m for m in found if (selection.wants_metric(m) if selection.metrics else default in (None, m))
        ]
        if not metrics:
            wanted = some(selection.metrics or [default])
            raise InputError(
                f"{path}: {task!r} has no metric {wanted}. Choose from {some(found, 10)} (--metric)."
            )
        shared = pl.DataFrame(
            {name: [record.get(name) for record in own] for name in COLUMNS}, schema=COLUMNS
        )
        for metric in metrics:
            scores = pl.Series([as_score(record["scores"].get(metric)) for record in own], dtype=pl.Float64)
            frames.append(shared.with_columns(metric=pl.lit(str(metric)), score=scores))
    return pl.concat(frames)


def as_score(value: object) -> float | None:
    """A finite number, or None."""
    try:
        score = WORDS.get(value.strip().lower()) if isinstance(value, str) else None
        score = float(value) if score is None else score  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return None
    return score if math.isfinite(score) else None


def digest(*content: object) -> str:
    """Identify an item by what it asks."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def read_text(path: Path) -> str:
    """Read a UTF-8 file.

    Raises:
        InputError: It is missing, too large or not UTF-8.
    """
    with open_text(path, MOST_RESULT_BYTES) as file:
        return file.read()


def parse_json(text: str | bytes, place: object, *, first_line: int = 1) -> Any:
    """Parse JSON, allowing NaN as Python's writers do.

    Raises:
        InputError: It is not JSON.
    """
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line, cause = first_line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        cause = "it nests too deeply" if isinstance(error, RecursionError) else cause
        raise InputError(
            f"{place}, line {line}: not valid JSON ({cause}). Use the whole file, as it was written."
        ) from error


@contextmanager
def expecting(path: Path, tool: str) -> Iterator[None]:
    """Report a file that lacks the shape its tool writes."""
    try:
        yield
    except (KeyError, IndexError, TypeError, AttributeError, ValueError, RecursionError) as error:
        cause = f"no field {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        raise InputError(
            f"{path}: not laid out as {tool} writes it ({cause}). Use the original file."
        ) from error
