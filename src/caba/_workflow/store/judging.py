"""Pair the models' scores as a request demands, and record the verdict."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from typing import Literal

import polars as pl

from caba._admission.contract import Contract
from caba._admission.decision import Comparison, decide
from caba._admission.evidence import Pairs, gather
from caba._admission.rules import GAFFKE
from caba._errors import InputError
from caba._receipts.entries import Admission, ClaimRecord, Proposal, UtilityRecord
from caba._receipts.parts import Demand, Request
from caba._results.pairing import pair
from caba._results.results import Results
from caba._store.history import History
from caba._store.state import Attempt, State
from caba._workflow.store.models import next_version
from caba._workflow.store.outcome import Outcome, outcome_of
from caba._workflow.store.requests import error_account, settings_of

STAGED = "staged"


def open_attempt(state: State, proposal: int | None = None) -> Attempt:
    """The attempt that may be judged, which must be that of entry `proposal` if one is given.

    Raises:
        InputError: There is none, or it is stale.
    """
    attempt = state.attempt
    if proposal is not None and (attempt is None or attempt.proposal != proposal):
        raise InputError(f"The attempt of entry {proposal} was closed or superseded meanwhile. See caba log.")
    if attempt is None:
        raise InputError(
            "No model is staged, and an attempt is judged only once. Stage one with caba propose."
        )
    if attempt.counter != state.counter:
        raise InputError(
            f"Attempt {attempt.request.attempt} is stale: the serving version, contract, anchors or tasks "
            f"have changed since entry {attempt.proposal} staged it. It stays charged. Propose the "
            "candidate again."
        )
    return attempt


def paired(demands: Sequence[Demand], results: Mapping[str, Results], model: str = STAGED) -> list[Pairs]:
    """Each comparison's pairs, from results named `model` and `vN`.

    Raises:
        InputError: A model lacks a task, or its items are not the other's.
    """
    contract, found = Contract(**settings_of(demands)), []
    by_task = {name: side.rows.partition_by("task", as_dict=True) for name, side in results.items()}

    def only(name: str, task: str) -> Results:
        if (task,) not in by_task[name]:
            raise InputError(
                f"{results[name].name} has no results for {task!r}, on which {name} must be evaluated."
            )
        return replace(results[name], rows=by_task[name][task,])

    for demand in demands:
        sides = only(f"v{demand.comparator}", demand.task), only(model, demand.task)
        if demand.evidence == "fresh":
            sides = _copies_as_one(sides[0]), _copies_as_one(sides[1])
        found += pair(*sides, contract, "baseline" if demand.role == "new" else "reference")
    return found


def _copies_as_one(results: Results) -> Results:
    """An item that appears under several ids is one draw."""
    rows = results.rows
    if rows["content"].null_count() or rows["cluster"].null_count() < rows.height:
        return results
    if rows["content"].n_unique() == rows["item"].n_unique():
        return results
    return replace(results, rows=rows.with_columns(cluster=pl.col("content")))


def judge(request: Request, results: Mapping[str, Results]) -> Comparison:
    """The verdict at the request's levels."""
    evidence = gather(Contract(**settings_of(request.demands)), paired(request.demands, results))
    exact = {demand.task for demand in request.demands if demand.evidence == "benchmark"}
    return decide([evidence], rule=GAFFKE, account=error_account(request.account, request.delta), exact=exact)


def scores_file(results: Mapping[str, Results]) -> bytes:
    """The scores as Parquet, from which the verdict can be reached again."""
    frames = [
        side.rows.with_columns(
            model=pl.lit(name),
            lower_is_better=pl.concat_str("task", "metric", separator="\n").is_in(
                ["\n".join(marked) for marked in side.lower_is_better]
            ),
        )
        for name, side in results.items()
    ]
    content = io.BytesIO()
    pl.concat(frames).write_parquet(content)
    return content.getvalue()


def read_scores(content: bytes) -> dict[str, Results]:
    """Read a `scores_file`."""
    return {
        name: Results(
            name,
            rows.drop("model", "lower_is_better"),
            frozenset(rows.filter("lower_is_better").select("task", "metric").unique().rows()),
        )
        for (name,), rows in pl.read_parquet(content).partition_by("model", as_dict=True).items()
    }


def claim_records(request: Request, comparison: Comparison) -> list[ClaimRecord]:
    """Each comparison's result, without the names of items."""
    demands = {(demand.task, demand.role == "new"): demand for demand in request.demands}
    records = []
    for task in comparison.tasks:
        demand = demands[task.task, task.claim.against == "baseline"]
        fields = {
            name: value
            for name, value in task.to_dict(items=False).items()
            if name in ClaimRecord.model_fields
        }
        records.append(ClaimRecord(**fields, comparator=demand.comparator, evidence=demand.evidence))
    return records


def record_verdict(
    history: History,
    attempt: Attempt,
    comparison: Comparison,
    *,
    produced_by: Literal["caba", "user"],
    scores: bytes,
    items: str | None = None,
    benchmarks: Mapping[str, tuple[str, int]] | None = None,
) -> Outcome:
    """Commit an admission, which moves the pointer if it accepts.

    Raises:
        InputError: The attempt was closed, or went stale, meanwhile.
    """
    request, proposal = attempt.request, history.entry(attempt.proposal).change
    assert isinstance(proposal, Proposal)  # noqa: S101 - Only a proposal opens an attempt.
    utility = UtilityRecord(
        produced_by=produced_by,
        rule="exact" if all(d.evidence == "benchmark" for d in request.demands) else comparison.rule,
        levels=asdict(comparison.levels),
        claims=claim_records(request, comparison),
        promoted=list(comparison.promoted),
        episodes=comparison.episodes,
        failed_episodes=len(comparison.failures),
        overlap_checked=request.method == "examples",
        guarantee=_guarantee(request),
        notes=list(comparison.notes),
        scores=history.artifacts.put_bytes(scores),
        libraries={name: version(name) for name in ("caba", "numpy")},
    )
    # What an episode raised may quote an item, so it is shown and not signed.
    why = replace(comparison, failures=()).reason

    def admission(state: State) -> Admission:
        open_attempt(state, attempt.proposal)
        return Admission(
            verdict=comparison.verdict,
            reason=_reason(why, comparison.verdict, state),
            version=next_version(state, attempt.staged) if comparison.verdict == "accept" else None,
            proposal=attempt.proposal,
            request=request,
            gate=proposal.gate,
            intent=proposal.intent,
            utility=utility,
            benchmarks=dict(benchmarks or {}),
            items=items,
        )

    entry, state = history.commit(admission)
    assert isinstance(entry.change, Admission)  # noqa: S101
    failures = [
        f"{len(comparison.failures):,} episodes failed, first {comparison.failures[0]}"
        for _ in comparison.failures[:1]
    ]
    return replace(
        outcome_of(entry.change, entry.number, state.serving), notes=(*comparison.notes, *failures)
    )


def _reason(why: str, verdict: str, state: State) -> str:
    if verdict == "accept":
        both = f"Both keys pass, and v{state.latest + 1} now serves. Deploy it with caba export DIR."
        return why.replace("The candidate passes the utility key.", both)
    return why.replace("Keep the baseline.", f"v{state.serving} still serves.")


def _guarantee(request: Request) -> str:
    def named(kind: str) -> str:
        return ", ".join(dict.fromkeys(demand.task for demand in request.demands if demand.evidence == kind))

    sentences = []
    if named("fresh") or named("sampled"):
        sentences.append(
            f"A wrong accept has probability at most {100 * request.accept_level:.3g}% in attempt "
            f"{request.attempt}, and {100 * request.delta:.3g}% over the whole history, if the items are "
            "independent draws that played no part in training."
        )
    if fixed := ", ".join(filter(None, (named("benchmark"), named("sampled")))):
        sentences.append(f"For {fixed}, the claim is about the benchmark's own items and no others.")
    return " ".join(sentences)
