"""promptfoo's `-o results.json`, in which each provider and prompt is a column."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from caba._errors import InputError
from caba._results.results import Results, Selection, digest, expecting, from_records

_OUTAGE = 2


def read_promptfoo(
    path: Path, document: Mapping[str, Any], column: str | None, selection: Selection
) -> Results:
    """Read one column, named by its number or its provider. A test's task is its `metadata.task`.

    Raises:
        InputError: The file has several columns and `column` does not pick one.
    """
    with expecting(path, "promptfoo"):
        rows = document["results"]["results"]
        providers = {row["promptIdx"]: row["provider"] for row in rows}
        chosen = [n for n in providers if column in (None, str(n))] or [
            n for n, provider in providers.items() if column in (provider.get("id"), provider.get("label"))
        ]
        if rows and len(chosen) != 1:
            listed = ", ".join(f"{n} ({p.get('label') or p.get('id')})" for n, p in sorted(providers.items()))
            raise InputError(f"{path} has the columns {listed}. Choose one, as in {path}::{min(providers)}")
        records = [_record(row, selection) for row in rows if row["promptIdx"] == chosen[0]]
    results = from_records(path, "promptfoo", records, selection, default="success")
    return replace(
        results, name=f"{path}::{chosen[0]}", sources=({**results.sources[0], "column": chosen[0]},)
    )


def _record(row: Mapping[str, Any], selection: Selection) -> dict[str, Any]:
    test = row.get("testCase") or {}
    # A run adds variables of its own to the row's, such as ids that differ every time.
    variables = {
        k: v for k, v in (test.get("vars") or row.get("vars") or {}).items() if not k.startswith("__")
    }
    metadata = test.get("metadata") or {}
    # testIdx is only a position, so a test is known by what it asks. Tests that ask the same are repeats.
    content = digest(variables, test.get("assert") or [])
    shown = " ".join(
        f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in sorted(variables.items())
    )
    scores = {**(row.get("namedScores") or {}), "score": row.get("score"), "success": row["success"]}
    return {
        "task": str(metadata.get("task", "promptfoo")),
        "item": f"{shown[:40]} #{content[:12]}".strip(),
        "repeat": str(row["testIdx"]),
        "content": content,
        "scores": dict.fromkeys(scores) if row.get("failureReason") == _OUTAGE else scores,
        **selection.groups(variables | metadata),
    }
