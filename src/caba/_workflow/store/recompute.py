"""`verify --recompute`: a signature does not prove a measurement, so make it again."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

from caba._errors import InputError, VerificationError, some
from caba._progress import Progress
from caba._receipts.entries import Admission, Proposal
from caba._receipts.statement import GateRecord
from caba._retention.rules import for_tag
from caba._store.chain import Survey, walk
from caba._store.history import History
from caba._store.state import State
from caba._workflow.gate_receipt import gate_record
from caba._workflow.store.anchor_sets import held_anchors
from caba._workflow.store.gating import guard_for, run_gate
from caba._workflow.store.judging import claim_records, judge, read_scores
from caba._workflow.store.models import Checkout, settings_for

_FREED = "its files were freed"


def recompute_history(
    history: History, found: Survey, only: Sequence[int] | None, device: str | None, progress: Progress
) -> tuple[list[int], dict[int, str]]:
    """The decisions that were reached again, and why others could not be.

    Raises:
        VerificationError: One comes out otherwise.
    """
    done, skipped = [], {}
    for link, before, _ in walk(history.ledger.rows(through=found.last.entry.number)):
        number, change = link.entry.number, link.entry.change
        if before is None or not isinstance(change, Proposal | Admission) or (only and number not in only):
            continue
        try:
            if isinstance(change, Admission):
                obstacle = _judge_again(history, change, found)
            elif (before.artifacts() | change.artifacts().keys()) - found.files.keys():
                obstacle = _FREED
            else:
                obstacle = _gate_again(history, change, before, device, progress)
        except VerificationError as error:
            raise VerificationError(f"Entry {number}: {error}") from error
        if obstacle:
            skipped[number] = obstacle
        else:
            done.append(number)
    if others := [number for number in only or () if number not in (*done, *skipped)]:
        raise InputError(f"Entry {some(others)} is not a proposal or an admission. See caba log.")
    return done, skipped


def _gate_again(
    history: History, change: Proposal, state: State, device: str | None, progress: Progress
) -> str | None:
    guard = guard_for(held_anchors(history, state), state, change.intent.tags if change.intent else ())
    with history.scratch() as scratch:
        settings = settings_for(history, state.contract.retention, device, progress, keeping=False)
        if change.gate.anchors.generated_replies and (replies := history.cache / "kept" / "shared").is_dir():
            # Replies are inputs to the measurement. No model's kept outputs are used.
            shutil.copytree(replies, scratch / "kept" / "shared")
            settings = replace(settings, kept=scratch / "kept", kept_secret=history.key.secret)
        checkout = Checkout(history, scratch)
        if "training_data_digest" in change.gate.path_facts:
            # What the gate trained on is not kept, so only the model that came of it can be measured again.
            if not change.staged:
                return "the inputs that it distilled on are not kept"
            whole = change.gate.model_copy(update={"step": 1.0})
            change = change.model_copy(update={"candidate": change.staged, "staged": None, "gate": whole})
        candidate = checkout(change.candidate, "the candidate")
        decision, update, terms = run_gate(state, guard, candidate, checkout, settings, trace=False)
        (folder := scratch / "shipped").mkdir()
        again = gate_record(decision, update, terms, folder=folder, created=datetime.now(UTC), signer=None)
        if (
            again.anchors.tokens_digest != change.gate.anchors.tokens_digest
            and change.gate.anchors.generated_replies
        ):
            return "the replies that an earlier model wrote are not kept on this machine"
        _require_same(change.gate, again, "the candidate")
        if change.staged:
            # The files that shipped, which need not be what the same step would write today.
            staged = checkout(change.staged, "the staged model")
            decision, update, terms = run_gate(state, guard, staged, checkout, settings, trace=False)
            again = gate_record(
                decision, update, terms, folder=folder, created=datetime.now(UTC), signer=None
            )
            _require_same(change.gate.model_copy(update={"step": 1.0}), again, "the model that it passed")
    return None


def _require_same(signed: GateRecord, again: GateRecord, subject: str) -> None:
    if (signed.anchors.digest, signed.anchors.count) != (again.anchors.digest, again.anchors.count):
        raise VerificationError("it was not measured on the anchors that the store held.")
    if signed.step != again.step:
        raise VerificationError(
            f"measured again, {subject} passes at step {again.step:g}, not {signed.step:g}."
        )
    slack = signed.arithmetic.allowance + again.arithmetic.allowance
    rule = signed.contract.rule
    claimed, found = (
        {"the serving version": gate.measurement.worst_kl}
        | {r.name: r.worst_kl for r in gate.references}
        | {
            f"{b.reference or 'the serving version'}{for_tag(b.tag)} by its {rule.figure}": b.score
            for b in gate.budgets
        }
        for gate in (signed, again)
    )
    for name, kl in found.items():
        other = claimed.get(name, -1.0)
        if not (
            math.isclose(kl, other, rel_tol=1e-3, abs_tol=slack) or (math.isnan(kl) and math.isnan(other))
        ):
            raise VerificationError(
                f"measured again, {subject} is {kl:.6g}{rule.unit} from {name}, not {other:.6g}."
            )


def _judge_again(history: History, change: Admission, found: Survey) -> str | None:
    if change.request.method == "live":
        return "live episodes need your own code to run"
    if change.utility.scores not in found.files:
        return _FREED
    comparison = judge(
        change.request, read_scores(history.artifacts.read(change.utility.scores, "the scores"))
    )
    signed, again = (
        [(c.task, c.metric, c.slice, c.status, c.pairs, c.wins, c.losses) for c in claims]
        for claims in (change.utility.claims, claim_records(change.request, comparison))
    )
    if signed != again or list(comparison.promoted) != change.utility.promoted:
        raise VerificationError(
            f"judged again, its scores do not give its comparisons ({comparison.verdict})."
        )
    return None
