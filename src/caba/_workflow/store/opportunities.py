"""`opportunities`: which valid updates the gate missed, by evidence that no learner saw.

Each proposal is a round. Its pool is the whole candidate and, if that differs, the step that was staged.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from caba._admission.audit import Round, audit
from caba._admission.contract import Contract
from caba._admission.evidence import gather
from caba._errors import InputError, some
from caba._progress import Progress
from caba._receipts.entries import Admission, Audit, Override, Proposal, Withdrawal
from caba._receipts.parts import Demand, StoredModel, Task
from caba._results.results import Results
from caba._store.history import History
from caba._workflow.store.anchor_sets import held_anchors
from caba._workflow.store.examples import Labelled
from caba._workflow.store.freshness import Item, record_items, used_before
from caba._workflow.store.judging import paired
from caba._workflow.store.models import Checkout, named_model, settings_for
from caba._workflow.store.requests import settings_of
from caba._workflow.store.result_files import by_model, read_model, require_models

_FATES = {"reject": "rejected on utility", "defer": "deferred", "accept": "shipped"}


@dataclass
class _Round:
    number: int
    proposal: Proposal
    fate: str
    episodes: int = 0

    @property
    def pool(self) -> dict[str, StoredModel]:
        whole, staged = self.proposal.candidate, self.proposal.staged
        if staged and self.proposal.gate.step == 1:
            return {f"staged-{self.number}": staged}
        return {f"candidate-{self.number}": whole} | ({f"staged-{self.number}": staged} if staged else {})

    @property
    def models(self) -> list[str]:
        comparators = {demand.comparator for demand in self.proposal.demands} or {self.proposal.parent}
        return [*self.pool, *(f"v{n}" for n in sorted(comparators))]

    def facts(self) -> dict[str, Any]:
        facts = {
            "candidate": self.proposal.candidate.name,
            "step": self.proposal.gate.step,
            "fate": self.fate,
        }
        return {"entry": self.number, **facts, "models": self.models}


def opportunities(
    history: History,
    sources: Sequence[Any],
    utility: Any,
    last: int | None,
    device: str | None,
    progress: Progress,
) -> dict[str, Any]:
    """See `Store.opportunities`."""
    if sources and utility is not None:
        raise InputError("Give results or --utility, not both.")
    rounds = _rounds(history, last)
    if not rounds or not (sources or utility is not None):
        return {"rounds": [each.facts() for each in rounds], "audit": None, "notes": []}
    state = history.ready()
    names = list(dict.fromkeys(name for each in rounds for name in each.models))
    tasks = {demand.task: demand.settings for each in rounds for demand in each.proposal.demands}
    if utility is None:
        found = by_model(
            sources, {name: name for name in names}, " ".join(f"{name}=FILE" for name in names[:3])
        )
        require_models(found, dict.fromkeys(names, list(tasks) or ["the audit's tasks"]))
        results = {name: read_model(name, found[name], tasks) for name in names}
        rows = {
            row
            for side in results.values()
            for row in side.rows.select("task", "item", "content").iter_rows()
        }
        items = [Item(*row) for row in rows]
    else:
        examples = Labelled.read(utility, state, None, held_anchors(history, state))
        settings, scored = settings_for(history, state.contract.retention, device, progress), {}
        results, items = {}, examples.items
        with history.scratch() as scratch:
            for name in names:
                model = named_model(history, name)[1]
                if model.digest not in scored:
                    every = {task: tasks.get(task, Task()) for task in examples.counts}
                    scored[model.digest] = examples.score(
                        Checkout(history, scratch)(model, name), every, settings
                    )
                results[name] = scored[model.digest]
    report = _audit(rounds, results)
    if reused := used_before(history, items):
        report["notes"].append(
            f"{len(reused):,} of these items were scored before, so a learner may have seen them."
        )
    counts = {name: report["audit"][name]["count"] for name in ("opportunities", "missed", "violations")}
    record = record_items(history, items)
    history.commit(lambda _: Audit(rounds=len(rounds), items=record, **counts))
    return report


def _rounds(history: History, last: int | None) -> list[_Round]:
    fates = {"reject": "rejected on retention", "accept": "shipped", "staged": "not judged"}
    rounds = {
        entry.number: _Round(entry.number, entry.change, fates[entry.change.verdict])
        for entry in history.entries(kind="proposal", last=last)
        if isinstance(entry.change, Proposal)
    }
    for kind in ("admission", "withdrawal", "override"):
        for change in (entry.change for entry in history.entries(kind=kind)):
            if isinstance(change, Admission | Withdrawal | Override) and change.proposal in rounds:
                own = rounds[change.proposal or 0]
                if isinstance(change, Admission):
                    own.fate, own.episodes = _FATES[change.verdict], change.utility.episodes
                else:
                    # An override is not the gate's doing, so it mends no miss.
                    own.fate = "withdrawn" if kind == "withdrawal" else f"{own.fate}, then overridden"
    return list(rounds.values())


def _audit(rounds: Sequence[_Round], results: Mapping[str, Results]) -> dict[str, Any]:
    facts, audited = [], []
    for each in rounds:
        pool = {name: _truth(each.proposal, results, name) for name in each.pool}
        valid = [name for name in pool if _tally([_round([pool[name]], None, 0)]).opportunities.count]
        audited.append(
            _round(list(pool.values()), len(pool) - 1 if each.fate == "shipped" else None, each.episodes)
        )
        one = _tally(audited[-1:])
        verdicts = {"missed": bool(one.missed.count), "violation": bool(one.violations.count)}
        facts.append(each.facts() | {"valid": valid, **verdicts, "surplus": pool})
    return {"rounds": facts, "audit": _tally(audited).to_dict(), "notes": []}


def _round(pool: Sequence[Mapping[str, float]], adopted: int | None, episodes: int) -> Round:
    gains, changes = [model["gain"] for model in pool], [[model["worst_change"]] for model in pool]
    return Round(seed=0, gains=gains, changes=changes, adopted=adopted, episodes=episodes)


# Thresholds differ by task and over time, so each figure is a surplus over its own. One history is one seed.
_tally = partial(audit, margin=0, resamples=1)


def _truth(proposal: Proposal, results: Mapping[str, Results], name: str) -> dict[str, float]:
    """By how much a model clears the gain asked of it, and the margin that it is nearest to."""
    demands = proposal.demands or _implied(proposal, results[name])
    if missing := [demand.task for demand in demands if demand.task not in results[name].tasks]:
        raise InputError(
            f"The audit has no {some(missing)}, which {name} answered for. Add it, or use --last."
        )
    contract, gains, changes, everything = Contract(**settings_of(demands)), list[float](), list[float](), []
    for part in gather(contract, paired(demands, results, name)):
        surplus = part.sample.mean * part.claim.scale.width - part.claim.threshold
        (gains if part.claim.role == "new" else changes).append(surplus)
        everything.append(part.differences)
    if not proposal.demands:
        gains.append(float(np.concatenate(everything).mean()) - proposal.contract.utility.min_gain)
    return {"gain": min(gains, default=0.0), "worst_change": min(changes, default=0.0)}


def _implied(proposal: Proposal, results: Results) -> list[Demand]:
    """With no utility key, an update is valid if it gains over all the audit and loses no task's margin."""
    terms, digest = proposal.contract.utility, proposal.gate.models.current.digest
    return [
        Demand(
            task=task,
            role="protected",
            comparator=proposal.parent,
            comparator_digest=digest,
            threshold=-terms.margin,
            evidence="benchmark",
            settings=Task().resolved(terms),
        )
        for task in sorted(results.tasks)
    ]
