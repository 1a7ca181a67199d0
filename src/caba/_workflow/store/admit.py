"""`admit`: judge the staged model on results that the user attests."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from caba._errors import InputError, some
from caba._receipts.parts import Request
from caba._results.results import Results
from caba._store.history import History
from caba._store.state import State
from caba._workflow.store.anchor_sets import held_anchors, require_apart
from caba._workflow.store.freshness import Item, check_items, record_items
from caba._workflow.store.judging import STAGED, judge, open_attempt, record_verdict, scores_file
from caba._workflow.store.notes import forget, require_meant
from caba._workflow.store.outcome import Outcome
from caba._workflow.store.request_document import draws, request_document
from caba._workflow.store.result_files import by_model, read_model, require_models

_OTHER_METHODS = {
    "live": "was proposed for live evaluation: finish it with Store.admit_live",
    "examples": "was to be scored by caba, which was interrupted: propose again, with unused examples",
}


def admit(history: History, sources: Sequence[Any], meant: int | None) -> Outcome:
    """See `Store.admit`."""
    state = history.ready()
    attempt = open_attempt(state)
    request = attempt.request
    if request.method != "results":
        raise InputError(f"Attempt {request.attempt} {_OTHER_METHODS[request.method]}.")
    require_meant(history, request, meant)
    results = _read(sources, request, state)
    items = _items(results, request, state)
    if any(item.content for item in items):
        require_apart(held_anchors(history, state), items)
    benchmarks = check_items(history, request.demands, items)
    notes = tuple(dict.fromkeys(note for side in results.values() for note in side.notes))
    outcome = record_verdict(
        history,
        attempt,
        replace(judge(request, results), notes=notes),
        produced_by="user",
        scores=scores_file(results),
        items=record_items(history, items),
        benchmarks=benchmarks,
    )
    forget(history)
    return outcome


def _read(sources: Sequence[Any], request: Request, state: State) -> dict[str, Results]:
    models = request_document(request)["models"]
    # Every version is a known name, so that the wrong one is reported as a missing comparator.
    names = {f"v{number}": f"v{number}" for number in range(state.latest + 1)}
    names |= dict.fromkeys(("serving", "current", "baseline"), f"v{state.serving}")
    names |= {model["digest"]: name for name, model in models.items()} | dict.fromkeys(
        (STAGED, "candidate"), STAGED
    )
    found = by_model(sources, names, "caba admit " + " ".join(f"{name}=FILE" for name in models))
    require_models(found, {name: model["tasks"] for name, model in models.items()})
    tasks = {demand.task: demand.settings for demand in request.demands}
    return {
        name: read_model(name, found[name], {task: tasks[task] for task in model["tasks"]})
        for name, model in models.items()
    }


def _items(results: dict[str, Results], request: Request, state: State) -> list[Item]:
    """The staged model's items, once they are seen to be those that the request fixed."""
    staged, demands = results[STAGED], {demand.task: demand for demand in request.demands}
    retired = {name for name, task in state.tasks.items() if task.retired}
    if extra := sorted(staged.tasks - demands.keys() - retired):
        raise InputError(
            f"The staged model's results hold {some(extra)}, but the request fixed the tasks "
            f"{some(demands, 10)}. Leave the others out, or protect them with caba tasks add and propose "
            "again."
        )
    # Either side may be the one that gives an item's content.
    contents = {
        (task, item): content
        for side in results.values()
        for task, item, content in side.rows.select("task", "item", "content").drop_nulls().iter_rows()
    }
    rows = staged.rows.filter(staged.rows["task"].is_in(list(demands))).unique(["task", "metric", "item"])
    for task, _, count in sorted(rows.group_by("task", "metric").len().rows()):
        demand = demands[task]
        if demand.items not in (None, count):
            raise InputError(
                f"The request fixed {demand.items:,} items for {task!r}, and the results hold {count:,}. "
                "Give exactly that many, chosen without looking at scores, or propose again with --items."
            )
        if demand.evidence == "sampled" and set(rows.filter(task=task)["item"]) != {
            draw["item"] for draw in draws(request, task)
        }:
            raise InputError(f"The items of {task!r} must be the request's draws: see caba status --json.")
    return [
        Item(task, item, contents.get((task, item)))
        for task, item in sorted(set(rows.select("task", "item").iter_rows()))
    ]
