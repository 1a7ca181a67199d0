"""`propose`: feasibility, then the retention key, and only then an attempt that costs error."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json
from safetensors import SafetensorError

from caba._errors import InputError
from caba._models.stored import ModelFiles, candidate_files, model_files
from caba._models.update import Stored
from caba._progress import Progress
from caba._receipts.entries import Intent, Proposal, RepairRecord
from caba._receipts.parts import Demand, StoredModel
from caba._receipts.statement import GateRecord
from caba._retention.steps import Steps
from caba._store.history import History
from caba._store.state import State
from caba._workflow.findings import Drift
from caba._workflow.gate_receipt import gate_record
from caba._workflow.store.anchor_sets import comparable, held_anchors, require_apart
from caba._workflow.store.gating import LIMITS, guard_for, retention_reason, run_gate, serving_for
from caba._workflow.store.models import Checkout, described, in_place, keep, next_version, settings_for
from caba._workflow.store.notes import note
from caba._workflow.store.outcome import Outcome, outcome_of
from caba._workflow.store.requests import Method, demands_for, request_for
from caba._workflow.store.tasks import task_name

if TYPE_CHECKING:
    from caba._results.results import Results
    from caba._workflow.store.examples import Labelled


@dataclass(frozen=True, kw_only=True)
class Options:
    """What the user asked. See `Store.propose`."""

    utility: Any
    new_task: str | None
    items: int | Mapping[str, int] | None
    live: bool
    intends: list[str]
    reason: str | None
    trace: bool
    blind: bool
    device: str | None
    distil: Any
    repair: bool
    task: Any
    rehearsal: Any
    seed: int
    time_limit: float | None
    progress: Progress

    def __post_init__(self) -> None:
        data = [given is not None for given in (self.task, self.rehearsal)]
        faults = {
            "--repair needs both --task and --rehearsal.": self.repair and not all(data),
            "--task, --rehearsal and --time-limit are for a repair: give --repair too.": not self.repair
            and (any(data) or self.time_limit is not None),
            "--intends needs a --reason, for the receipt.": self.intends and not (self.reason or "").strip(),
            "--reason explains --intends: give both, or neither.": self.reason and not self.intends,
            "--trace names each step's worst anchor, so it cannot go with --blind.": self.trace
            and self.blind,
            "Give examples or ask for live evaluation, not both.": self.live and self.utility is not None,
            "--items is for results that you bring. Examples and live episodes set their own number.": (
                self.items is not None and self.method != "results"
            ),
        }
        if fault := next((fault for fault, found in faults.items() if found), None):
            raise InputError(fault)

    @property
    def method(self) -> Method:
        return "live" if self.live else "results" if self.utility is None else "examples"


def propose(history: History, candidate: Any, options: Options) -> Outcome:
    """See `Store.propose`."""
    state = history.ready()
    try:
        with history.scratch() as scratch:
            outcome = _Proposer(history, state, options, scratch).propose(candidate)
    except InputError as error:
        if options.blind and any(f"{group}/" in str(error) for group in state.groups):
            raise InputError(
                "An anchor cannot be used. Have the store's owner propose without --blind."
            ) from None
        raise
    return outcome.blinded() if options.blind else outcome


class _Proposer:
    def __init__(self, history: History, state: State, options: Options, scratch: Path) -> None:
        self._history, self._state, self._options, self._scratch = history, state, options, scratch
        self._checkout = Checkout(history, scratch)
        self._settings = settings_for(history, state.contract.retention, options.device, options.progress)
        self._held = held_anchors(history, state)
        if options.distil is not None:
            self._settings = replace(self._settings, distil=self._lessons())
        self._guard = guard_for(self._held, state, options.intends)
        self._new_task = None if options.new_task is None else task_name(options.new_task)
        self._repaired: RepairRecord | None = None
        self._benchmarks: dict[str, tuple[str, int]] = {}
        self._demands = self._plan()

    @cached_property
    def _examples(self) -> "Labelled":
        from caba._workflow.store.examples import Labelled

        return Labelled.read(self._options.utility, self._state, self._new_task, self._held)

    def _lessons(self) -> Any:
        """The gate sees only the anchors that protect today, and a model may be trained on none of them."""
        from caba._models.rows.paths import read_lessons

        return read_lessons(
            self._held.kind, self._options.distil, comparable(self._held, self._state).anchors
        )

    def _plan(self) -> list[Demand]:
        state, options = self._state, self._options
        if options.method == "results" and not state.contract.utility.required:
            if self._new_task or options.items:
                raise InputError("This store is retention-only, so it asks for no evidence. See caba.toml.")
            return []
        if options.method != "examples":
            return demands_for(state, self._new_task, options.items, options.method)
        from caba._workflow.store.freshness import check_items

        examples = self._examples
        self._new_task = examples.new_task(state, self._new_task)
        counts = {
            task: n for task, n in examples.counts.items() if task in (self._new_task, *state.protected)
        }
        demands = demands_for(state, self._new_task, counts, "examples")
        for demand in demands:
            if (
                self._held.kind.takes_features
                and state.versions[demand.comparator].lineage != state.current.lineage
            ):
                raise InputError(
                    f"The reference of {demand.task!r}, v{demand.comparator}, takes other features than "
                    "these. Evaluate it yourself and use caba admit, or choose another: caba tasks add "
                    "--reference."
                )
        examples.require_feasible(state, demands)
        require_apart(comparable(self._held, state), examples.of(counts), examples.examples.anchors)
        self._benchmarks = check_items(self._history, demands, examples.of(counts))
        return demands

    def propose(self, candidate: Any) -> Outcome:
        history, options = self._history, self._options
        serving = self._checkout(self._state.current.model, f"v{self._state.serving}")
        files = candidate_files(candidate, replace(self._settings, serving=serving))
        if options.repair:
            files = self._repair(files)
        gate, found, drift = self._gate(files)
        keep(history, files)
        staged = self._keep_shipped(gate, described(files))
        scoring = bool(staged) and options.method == "examples"
        # Comparators go first, so that examples that cannot be scored cost no error.
        results = self._score_comparators() if scoring else {}
        outcome, state = self._commit(gate, found, drift, described(files), staged)
        outcome = replace(outcome, seconds=drift.seconds, drift=drift)
        if scoring:
            return self._finish(outcome, state, results)
        if outcome.request and state.attempt:
            note(history, "proposed", state.attempt.request)
        return outcome

    def _repair(self, files: ModelFiles) -> ModelFiles:
        from caba._workflow.store.repairing import repair_into

        state, options, folder = self._state, self._options, self._scratch / "repaired"
        held_out = {"anchors": comparable(self._held, state).anchors} if self._held.members else {}
        if options.method == "examples":
            held_out["utility examples"] = self._examples.examples.anchors
        candidate = in_place(files)
        self._repaired = repair_into(
            folder,
            serving_for(candidate, state, self._checkout),
            candidate,
            options,
            held_out=held_out,
            budget=state.contract.retention.budget,
            cache=self._history.cache,
            settings=replace(self._settings, kept=None),
        )
        name = f"{files.name}, repaired"
        return candidate_files(
            replace(candidate, folder=folder, name=name, address="", revision=None), self._settings
        )

    def _gate(self, files: ModelFiles) -> tuple[GateRecord, str, Drift]:
        state, options, folder = self._state, self._options, self._scratch / "shipped"
        decision, update, terms = run_gate(
            state, self._guard, in_place(files), self._checkout, self._settings, trace=options.trace
        )
        folder.mkdir()
        try:
            if decision.policy:
                decision.policy.save(folder)
        except SafetensorError as error:
            raise InputError(f"{folder}: cannot be written ({error}). Check the free space.") from error
        gate = gate_record(
            decision, update, terms, folder=folder, created=datetime.now(UTC), signer=None, limits=LIMITS
        )
        if gate.models.candidate.files != files.files:
            raise InputError(f"{files.name} changed while caba was using it. Try again once it is written.")
        return gate, retention_reason(decision, update, terms, blind=options.blind), decision.drift

    def _keep_shipped(self, gate: GateRecord, candidate: StoredModel) -> StoredModel | None:
        shipped, folder, current = gate.models.shipped, self._scratch / "shipped", self._state.current.model
        if shipped is None:
            return None
        for name, digest in shipped.files.items():
            self._history.artifacts.put(folder / name, digest)
        entries = gate.contract.entries or []
        known = [model for model in (current.base, current, candidate.base) if model]
        base = (
            next(model for model in known if model.digest == gate.models.base.digest)
            if gate.models.base
            else None
        )
        return StoredModel(
            name=entries[Steps(tuple(entries)).index(gate.step)] if len(entries) > 1 else candidate.name,
            kind=candidate.kind,
            digest=shipped.digest,
            files=shipped.files,
            representation=model_files(folder).representation
            if self._held.kind.takes_features
            else current.representation,
            base=base,
        )

    def _commit(
        self, gate: GateRecord, found: str, drift: Drift, candidate: StoredModel, staged: StoredModel | None
    ) -> tuple[Outcome, State]:
        history, options = self._history, self._options
        notes = [f"Repair: {self._repaired.summary}"] if self._repaired else []
        groups = list(dict.fromkeys(anchor.group for anchor in self._guard.active.members))
        details = history.artifacts.put_bytes(
            to_json(asdict(replace(drift, seconds=0.0)), inf_nan_mode="strings")
        )
        items = self._record_items() if staged and options.method == "examples" else None
        repeats = history.ledger.count(kind="proposal", candidate=candidate.digest)
        if repeats:
            notes.append(
                f"This candidate has been proposed {'once' if repeats == 1 else f'{repeats:,} times'} "
                "before. Each answer tells something about the anchors, and repeated steps add up."
            )

        def proposal(state: State) -> Proposal:
            if state.counter != self._state.counter:
                raise InputError(
                    "The store changed while this candidate was being measured, so the answer no longer "
                    "holds. Nothing was recorded. Propose it again."
                )
            request = (
                request_for(state, self._demands, staged.digest, options.method)
                if staged and self._demands
                else None
            )
            if request and state.attempt:
                notes.append(
                    f"This supersedes attempt {state.attempt.request.attempt}, which counts as not accepted."
                )
            earlier = max((state.groups[name].queries for name in groups), default=0)
            return Proposal(
                verdict="staged" if request else "accept" if staged else "reject",
                reason=f"{found} {self._next_step(state)}" if staged else found,
                version=next_version(state, staged) if staged and not request else None,
                parent=state.serving,
                counter=state.counter,
                contract=state.contract,
                contract_digest=state.contract.fingerprint(),
                groups=groups,
                candidate=candidate,
                staged=staged,
                gate=gate.model_copy(
                    update={"anchors": gate.anchors.model_copy(update={"earlier_queries": earlier})}
                ),
                intent=Intent(tags=options.intends, reason=options.reason, anchors=self._guard.exempt)
                if options.reason
                else None,
                repair=self._repaired,
                new_task=self._new_task,
                demands=self._demands,
                request=request,
                proposed_before=repeats,
                details=details,
                items=items,
            )

        entry, state = history.commit(proposal)
        assert isinstance(entry.change, Proposal)  # noqa: S101
        return replace(outcome_of(entry.change, entry.number, state.serving), notes=tuple(notes)), state

    def _next_step(self, state: State) -> str:
        if not self._demands:
            return (
                f"v{state.latest + 1} now serves, on the retention key alone. Deploy it with caba export DIR."
            )
        models = ["staged", *(f"v{n}" for n in sorted({demand.comparator for demand in self._demands}))]
        return {
            "results": "Get the models with caba export DIR --requested, evaluate, and run: caba admit "
            + " ".join(f"{name}=FILE" for name in models),
            "examples": "caba scores it next.",
            "live": "Evaluate it with Store.admit_live.",
        }[self._options.method]

    def _record_items(self) -> str:
        from caba._workflow.store.freshness import record_items

        return record_items(self._history, self._examples.of({demand.task for demand in self._demands}))

    def _score(self, model: Stored, demands: list[Demand]) -> "Results":
        return self._examples.score(
            model, {demand.task: demand.settings for demand in demands}, self._settings
        )

    def _score_comparators(self) -> dict[str, "Results"]:
        return {
            f"v{n}": self._score(
                self._checkout(self._state.versions[n].model, f"v{n}"),
                [d for d in self._demands if d.comparator == n],
            )
            for n in sorted({demand.comparator for demand in self._demands})
        }

    def _finish(self, staged: Outcome, state: State, results: dict[str, "Results"]) -> Outcome:
        from caba._workflow.store.judging import STAGED, judge, open_attempt, record_verdict, scores_file

        attempt = open_attempt(state)
        results[STAGED] = self._score(self._checkout(attempt.staged, STAGED), self._demands)
        judged = record_verdict(
            self._history,
            attempt,
            judge(attempt.request, results),
            produced_by="caba",
            scores=scores_file(results),
            benchmarks=self._benchmarks,
        )
        return replace(
            judged,
            seconds=staged.seconds,
            drift=staged.drift,
            proposed_before=staged.proposed_before,
            notes=staged.notes,
        )
