"""Live evaluation of the staged model."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from caba._errors import InputError
from caba._models.kinds import kind_of
from caba._progress import silent
from caba._receipts.entries import LiveStart
from caba._receipts.parts import StoredModel
from caba._store.history import History
from caba._store.state import State
from caba._workflow.episodes import Run
from caba._workflow.live import LiveTest
from caba._workflow.store.judging import open_attempt, record_verdict
from caba._workflow.store.models import Checkout, settings_for
from caba._workflow.store.outcome import Outcome
from caba._workflow.store.requests import error_account, settings_of


def admit_live(
    history: History,
    run: Run,
    load: Callable[[Path], Any] | None,
    rules: Mapping[str, Any],
    spending: Mapping[str, Any],
) -> Outcome:
    """See `Store.admit_live`. `rules` are arguments of `LiveTest`, and `spending` of its `run`."""
    state = history.ready()
    attempt = open_attempt(state)
    request = attempt.request
    if request.method != "live":
        raise InputError(
            f"Attempt {request.attempt} fixed another test. Propose with live=True for this one."
        )

    def start(now: State) -> LiveStart:
        if open_attempt(now, attempt.proposal) != attempt or attempt.running:
            raise InputError(
                f"Attempt {request.attempt} has episodes that never reported, and to run them again would be "
                "to choose among outcomes. If no other process is running them, propose again."
            )
        return LiveStart(proposal=attempt.proposal)

    with history.scratch() as scratch:
        checkout = Checkout(history, scratch)

        def policy(model: StoredModel, name: str) -> Any:
            stored = checkout(model, name)
            if load is not None:
                return load(stored.folder)
            settings = settings_for(history, state.contract.retention, None, silent, keeping=False)
            return kind_of(stored).load(stored, settings)

        comparators = {d.comparator for d in request.demands}
        policies = {n: policy(state.versions[n].model, f"v{n}") for n in comparators}
        test = LiveTest(
            run,
            policies.get(state.serving),
            policy(attempt.staged, "staged"),
            protected={d.task: policies[d.comparator] for d in request.demands if d.role == "protected"},
            account=error_account(request.account, request.delta),
            seed=request.seed,
            resume=json.loads(history.artifacts.read(attempt.paused, "The paused test"))
            if attempt.paused
            else None,
            **settings_of(request.demands),
            **rules,
        )
        test.run(
            **{**spending, "budget": min(spending["budget"], 0)}
        )  # Bad settings must not end the attempt.
        history.commit(start)
        try:
            test.run(**spending)
        finally:
            # After an interruption too, so that the pairs counted so far are never drawn again.
            scores = json.dumps(test.state()).encode()
            outcome = record_verdict(history, attempt, test.result, produced_by="caba", scores=scores)
    return outcome
