"""What a report says about one decision. Both formats are drawn from this."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from caba._errors import InputError
from caba._receipts import entries as form
from caba._receipts.statement import GateRecord
from caba._report.history import History, history_of
from caba._report.text import counted, nats
from caba._retention.rules import for_tag
from caba._store.summary import summary

if TYPE_CHECKING:
    from caba._admission.decision import Comparison

Details = Mapping[str, Any]
"""A `Drift` as JSON data."""

_DECISIONS = (form.Proposal, form.Admission, form.Override)
_LATER = (*_DECISIONS, form.Rollback, form.Withdrawal)


@dataclass(frozen=True, kw_only=True)
class Story:
    """One decision.

    Attributes:
        verdict: "accept", "reject", "defer", "staged", "override", or "none" before the first decision.
        reason: As recorded. It may name an anchor.
        since: The latest entry after it that decided or undid something.
        waived: The keys that an override passed over.
        no_utility: Why there is no utility evidence, where there is none.
        comparators: Their names, where they are not the versions of a store.
    """

    verdict: str
    headline: str
    reason: str
    created: datetime
    candidate: str | None = None
    entry: form.Entry | None = None
    since: str | None = None
    gate: GateRecord | None = None
    details: Details | None = None
    proposal: form.Proposal | None = None
    utility: form.UtilityRecord | None = None
    waived: Sequence[str] = ()
    no_utility: str = "Not judged"
    history: History | None = None
    warnings: list[str] = field(default_factory=list)
    comparators: Sequence[str] = ()

    def comparator(self, claim: form.ClaimRecord) -> str:
        """What a task was compared with."""
        return self.comparators[claim.comparator] if self.comparators else f"v{claim.comparator}"


def comparison_story(comparison: "Comparison") -> Story:
    """A one-off comparison's verdict."""
    claims = [
        form.ClaimRecord(
            **{k: v for k, v in task.to_dict(items=False).items() if k in form.ClaimRecord.model_fields},
            comparator=int(task.claim.against == "reference"),
            evidence="fresh",
        )
        for task in comparison.tasks
    ]
    # It is drawn and never stored, so it has no digest of the scores.
    drawn: dict[str, Any] = {
        "produced_by": "user",
        "claims": claims,
        "failed_episodes": len(comparison.failures),
        **{
            name: getattr(comparison, name) for name in ("rule", "promoted", "episodes", "guarantee", "notes")
        },
    }
    chosen = f"Candidate {comparison.candidate + 1}" if comparison.pool else "The candidate"
    headlines = {
        "accept": f"{chosen} passes the utility key",
        "reject": "The evidence is against the update",
        "defer": "The evidence does not decide",
    }
    return Story(
        verdict=comparison.verdict,
        headline=headlines[comparison.verdict],
        reason=comparison.reason,
        created=datetime.now(UTC),
        utility=form.UtilityRecord.model_construct(**drawn),
        comparators=("baseline", "reference"),
    )


def gate_story(gate: GateRecord, details: Details | None) -> Story:
    """A one-off gate's decision."""
    rule, nearest = gate.contract.rule, gate.nearest()
    if nearest is None:
        reason = "There are no anchors, so the update passes unchecked."
    elif gate.step:
        reason = (
            f"Its {rule.figure} is {nats(nearest.score)}{rule.budget_unit}, within the budget of "
            f"{nearest.budget:g}{for_tag(nearest.tag)}. This does not show that it helps."
        )
    else:
        reason = (
            f"No step fits the budget of {nearest.budget:g}{rule.budget_unit}{for_tag(nearest.tag)}. "
            f"The whole candidate's {rule.figure} is {nats(nearest.score)}."
        )
    return Story(
        verdict=gate.verdict,
        headline=f"{_opening(_share(gate))} may ship" if gate.step else "None of the update may ship",
        reason=reason
        if gate.step or gate.witnesses
        else "The candidate changes no weight of the current model.",
        created=gate.created,
        candidate=gate.models.candidate.name,
        gate=gate,
        details=details,
        no_utility="Not part of a one-off gate",
    )


def store_story(
    entries: Sequence[form.Entry], details: Callable[[int], Details | None], number: int | None
) -> Story:
    """The decision in entry `number`, by default the latest, within a whole history.

    Raises:
        InputError: That entry is not a decision.
    """
    history, decisions = history_of(entries), [e.number for e in entries if isinstance(e.change, _DECISIONS)]
    if number is not None and number not in decisions:
        latest = (
            f"The latest are {', '.join(map(str, decisions[-5:]))}." if decisions else "There is none yet."
        )
        raise InputError(f"Entry {number} is not a decision of this store. {latest}")
    if not decisions:
        reason = "No candidate has been proposed. Add anchors, then run caba propose CANDIDATE."
        return Story(
            verdict="none", headline="v0 serves", reason=reason, created=entries[-1].created, history=history
        )
    entry = entries[decisions[-1] if number is None else number]
    change = entry.change
    assert isinstance(change, _DECISIONS)  # noqa: S101 - It is one of the decisions.
    origin = entry.number if isinstance(change, form.Proposal) else change.proposal
    proposal = None if origin is None else entries[origin].change
    assert proposal is None or isinstance(proposal, form.Proposal)  # noqa: S101 - Replay has checked it.
    model = proposal.candidate if proposal else change.model
    later = [each for each in entries[entry.number + 1 :] if isinstance(each.change, _LATER)]
    return Story(
        verdict=getattr(change, "verdict", "override"),
        headline=_headline(change, proposal),
        reason=f"{change.who}: {change.reason}" if isinstance(change, form.Override) else change.reason,
        created=entry.created,
        candidate=model.name if model else None,
        entry=entry,
        since=f"Entry {later[-1].number}: {summary(later[-1])}. v{history.state.serving} serves now."
        if later
        else None,
        gate=proposal.gate if proposal else None,
        details=None if origin is None else details(origin),
        proposal=proposal,
        utility=_utility(entries[origin or 0 : entry.number + 1], origin),
        waived=change.waived if isinstance(change, form.Override) else (),
        no_utility=_no_utility(proposal),
        history=history,
        warnings=_warnings(change, proposal, history),
    )


def _opening(words: str) -> str:
    return words[0].upper() + words[1:]


def _share(gate: GateRecord) -> str:
    step = gate.step
    if gate.step_means:
        return gate.step_means
    return "the whole update" if step == 1 else f"{100 * step:g}% of the update"


def _headline(change: form.Proposal | form.Admission | form.Override, proposal: form.Proposal | None) -> str:
    if isinstance(change, form.Override):
        keys = f"the {change.waived[0]} key" if len(change.waived) == 1 else "either key"
        return f"v{change.version.number} shipped without {keys}"
    kept = f"v{proposal.parent} stays" if proposal else "Nothing ships"
    if change.version:
        return f"v{change.version.number} ships, with {_share(change.gate)}"
    if change.verdict == "staged":
        return f"{_opening(_share(change.gate))} awaits evidence"
    if isinstance(change, form.Proposal):
        return (
            f"{kept}: no step of the update fits"
            if change.gate.witnesses
            else f"{kept}: nothing would change"
        )
    return (
        f"{kept}: the evidence {'is against the update' if change.verdict == 'reject' else 'does not decide'}"
    )


def _utility(entries: Sequence[form.Entry], origin: int | None) -> form.UtilityRecord | None:
    changes = (entry.change for entry in reversed(entries))
    return next((c.utility for c in changes if isinstance(c, form.Admission) and c.proposal == origin), None)


def _no_utility(proposal: form.Proposal | None) -> str:
    if proposal is None:
        return "Not judged"
    if not proposal.contract.utility.required and not proposal.request:
        return "Not required by the contract"
    return "Awaits evidence" if proposal.request else "Not reached"


def _warnings(change: form.Change, proposal: form.Proposal | None, history: History) -> list[str]:
    warnings = []
    if proposal and proposal.proposed_before:
        times = "once" if proposal.proposed_before == 1 else counted(proposal.proposed_before, "time")
        warnings.append(f"This candidate had been proposed {times} before.")
    if proposal and proposal.repair:
        warnings.append(f"The candidate was repaired first. {proposal.repair.summary}")
    if proposal and (intent := proposal.intent):
        exempt = f"{counted(len(intent.anchors), 'anchor')} tagged {', '.join(intent.tags)}"
        warnings.append(f"An intended change exempted {exempt}: {intent.reason}")
    if proposal and change.shipped and change.shipped.model != proposal.staged:
        warnings.append(
            "The model that shipped is not one that the gate passed. The measurements are its proposal's."
        )
    if (attempt := history.state.attempt) and change is proposal and attempt.request == proposal.request:
        warnings += ["The store has changed since, so the staged model is stale."] * (
            attempt.counter != history.state.counter
        )
    return warnings
