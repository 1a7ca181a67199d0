"""lm-eval's `--log_samples` output: `samples_<task>_<time>.jsonl` beside `results_<time>.json`."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from caba._errors import InputError, some
from caba._results.results import (
    Results,
    Selection,
    digest,
    expecting,
    from_records,
    merge,
    parse_json,
    read_text,
)

SAMPLES = re.compile(r"samples_(?P<task>.+)_(?P<time>\d{4}-\d\d-\d\dT[\d.:-]+)\.jsonl", re.IGNORECASE)


def read_run(path: Path, selection: Selection) -> Results:
    """Read the samples that belong to a `results_<time>.json`.

    Raises:
        InputError: They are not beside it.
    """
    time = path.stem.removeprefix("results_")
    files = [
        f for f in sorted(path.parent.iterdir()) if (m := SAMPLES.fullmatch(f.name)) and m["time"] == time
    ]
    if not files:
        raise InputError(
            f"{path} holds only averages, and no samples_<task>_{time}.jsonl lies beside it. "
            "Run lm-eval with --log_samples, and keep its file names."
        )
    results = merge(str(path), [read_samples(file, selection) for file in files])
    check_complete(path, results, selection)
    return results


def check_complete(summary: Path, results: Results, selection: Selection) -> None:
    """Refuse a run that evaluated a task whose samples are gone, since that task would go unprotected."""
    with expecting(summary, "lm-eval"):
        evaluated = parse_json(read_text(summary), summary).get("configs", {})
    if lost := sorted(set(filter(selection.wants_task, evaluated)) - results.tasks):
        raise InputError(
            f"{summary} evaluated {some(lost)}, whose samples files are not beside it. "
            "Restore them, or name the tasks to judge (--task)."
        )


def read_samples(path: Path, selection: Selection) -> Results:
    """Read one task. Each metric under each filter is a score of its own, named "metric,filter".

    Raises:
        InputError: The file is damaged or renamed, or has no per-item score.
    """
    name = SAMPLES.fullmatch(path.name)
    if name is None:
        raise InputError(
            f"{path} looks like lm-eval samples, whose task is in the file name only. "
            "Give it back its name, samples_<task>_<time>.jsonl."
        )
    task, summary_path = name["task"], path.with_name(f"results_{name['time']}.json")
    summary = parse_json(read_text(summary_path), summary_path) if summary_path.exists() else {}
    with expecting(summary_path, "lm-eval"):
        config = summary.get("configs", {}).get(task, {})
        filters = [entry["name"] for entry in config.get("filter_list") or []]
        aggregations = {m["metric"]: m.get("aggregation", "mean") for m in config.get("metric_list") or []}
        lower = {
            m for m, higher in summary.get("higher_is_better", {}).get(task, {}).items() if higher is False
        }

    # Split on newline alone: U+2028 stands unescaped inside strings.
    lines = [(n, line) for n, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]
    records: dict[tuple[str, int], dict[str, Any]] = {}
    seen: Counter[tuple[str, str | None]] = Counter()
    skipped: set[str] = set()
    for number, line in lines:
        with expecting(Path(f"{path}, line {number}"), "lm-eval"):
            row = parse_json(line, path, first_line=number)
            item, named = str(row["doc_id"]), row.get("filter")
            earlier = seen[item, named]
            seen[item, named] += 1
            # Older files have a row for each filter, in order, with no name. Otherwise a second row is a
            # duplicate, and is kept as one.
            label = named or (
                filters[earlier] if earlier < len(filters) else f"filter {earlier + 1}" * bool(earlier)
            )
            record = records.setdefault(
                (item, earlier if named else 0),
                {
                    "task": task,
                    "item": item,
                    "line": number,
                    "scores": {},
                    **selection.groups(row.get("doc")),
                },
            )
            if "doc_hash" in row:
                record["content"] = digest(row["doc_hash"], row.get("target_hash"))
            for metric in _metrics(row):
                if _is_average(metric, row.get(metric), aggregations):
                    record["scores"][metric if label in ("", "none") else f"{metric},{label}"] = row.get(
                        metric
                    )
                else:
                    skipped.add(metric)
    if skipped and selection.wants_task(task) and not any(record["scores"] for record in records.values()):
        raise InputError(
            f"{path}: {some(sorted(skipped))} is not an average of per-item scores, so it cannot be "
            "compared in pairs. Leave this task out (--task names those to judge)."
        )
    note = (
        f"Not judged on {task}, since it is not an average of per-item scores: {', '.join(sorted(skipped))}."
    )
    notes = [note] if skipped and selection.wants_task(task) and not selection.metrics else []
    results = from_records(path, "lm-eval", records.values(), selection, notes=notes)
    marked = {(task, metric) for metric in results.rows["metric"].unique() if metric.split(",")[0] in lower}
    return replace(results, lower_is_better=frozenset(marked))


def _metrics(row: Mapping[str, Any]) -> list[str]:
    fixed = {"doc_id", "doc", "target", "arguments", "resps", "filtered_resps", "filter"}
    return row.get("metrics") or [key for key in row if key not in fixed and not key.endswith("_hash")]


def _is_average(metric: str, value: object, aggregations: Mapping[str, str]) -> bool:
    # An item's "perplexity" is a log-likelihood, which runs the other way.
    averaged = aggregations.get(metric, "mean") in ("mean", "nanmean")
    return averaged and metric != "perplexity" and not isinstance(value, list | dict)
