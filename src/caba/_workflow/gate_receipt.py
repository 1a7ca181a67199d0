"""Writing down a gate's decision."""

import hashlib
import json
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np

from caba._files.manifest import files_beside, manifest, manifest_digest
from caba._models.update import Identity, Update
from caba._receipts import statement as form
from caba._retention.contracts import Standing
from caba._retention.steps import Steps
from caba._workflow.gate_reason import caveat
from caba._workflow.retention import Decision
from caba._workflow.terms import Terms

LIMITS = [
    "This is the retention key for one update. It does not show that the update helps.",
    "It bounds drift from the current model on these anchors alone. Small steps add up over many updates.",
    "It holds for the files as written, computed in float32 or better. Merging or quantising them voids it.",
]


def gate_record(
    decision: Decision,
    update: Update,
    terms: Terms,
    *,
    folder: Path,
    created: datetime,
    signer: str | None,
    earlier_queries: int | None = None,
    limits: Sequence[str] = LIMITS,
) -> form.GateRecord:
    """The record of a decision whose model, if it has one, is in `folder`."""
    origin, outcome, drift = update.provenance(), decision.outcome, decision.drift
    shipped = Identity("shipped", manifest(folder, files_beside(folder))) if decision.policy else None
    rounding, rule, entries = update.arithmetic.rounding, decision.rule, update.steps.entries
    eta = getattr(update.anchors, "eta", None)
    quantised = (
        eta and f"The anchors are quantised: each is up to {eta:.3g} from the input that it stands for."
    )

    def findings(found: dict[float, Standing]) -> list[form.Finding]:
        return [
            form.Finding(
                step=step,
                anchor=update.anchors.id(each.anchor),
                position=each.position,
                kl=each.kl,
                score=each.score,
                reference=each.limit.reference,
                tag=each.limit.tag,
            )
            for step, each in found.items()
        ]

    contract = form.ContractRecord(
        name=rule.name,
        violations=rule.violations,
        quantile=rule.quantile,
        output=update.output.name,
        divergence=drift.divergence,
        budget=terms.budget,
        tag_budgets=dict(terms.tag_budgets),
        temperature=terms.temperature,
        path=origin.path,
        entries=list(entries) or None,
        grid=None if entries else terms.grid,
        continuous=terms.continuous,
        monotone=update.steps.grows_at(terms.temperature) and not rule.reads_labels,
        min_step=terms.min_step,
        max_rank=origin.max_rank,
        allow_empty_anchors=terms.allow_empty_anchors,
    )
    return form.GateRecord(
        format_version=form.FORMAT_VERSION,
        created=created,
        verdict="accept" if outcome.step else "reject",
        step=outcome.step,
        step_means=_meaning(outcome.step, update.steps),
        path_facts=dict(update.steps.facts(outcome.step or 1.0)),
        models=form.Models(
            current=_model(origin.current),
            candidate=_model(origin.candidate),
            base=_model(origin.base) if origin.base else None,
            shipped=_model(shipped) if shipped else None,
        ),
        contract=contract,
        contract_digest=contract.digest_of_json(),
        anchors=form.AnchorSet(
            digest=update.anchors.digest,
            count=drift.anchors,
            positions=drift.positions,
            labels_digest=_labels_digest(update) if rule.reads_labels else None,
            tags_digest=_tags_digest(update) if terms.tag_budgets else None,
            tokens_digest=origin.tokens,
            generated_replies=dict(origin.replies),
            eta=eta,
            searches=decision.searches,
            queries=len({*outcome.tried, *decision.curve, outcome.step or 1.0}),
            earlier_queries=earlier_queries,
        ),
        measurement=form.Measurement(
            step=outcome.step or 1.0,
            worst_kl=drift.worst_kl,
            worst_anchor=drift.worst_anchor,
            mean_kl=drift.mean_kl,
            flips=drift.flips,
            fixed=drift.fixed,
            broken=drift.broken,
            scores_digest=decision.scores.digest(),
        ),
        budgets=[
            form.BudgetRecord(
                reference=each.limit.reference,
                tag=each.limit.tag,
                anchors=each.limit.count,
                budget=each.limit.budget,
                allowance=each.limit.allowance,
                score=each.score,
                over=each.limit.over(decision.scores) if each.limit.reference is None else None,
            )
            for each in decision.standings
        ],
        references=[
            form.ReferenceRecord(
                name=reference.name,
                digest=manifest_digest(reference.identity.files),
                anchors=reference.anchors,
                budget=reference.budget,
                allowance=reference.allowance,
                worst_kl=reference.worst_kl,
                worst_anchor=reference.worst_anchor,
            )
            for reference in decision.references
        ],
        witnesses=findings(outcome.witnesses),
        unchanged_steps=decision.unchanged,
        trace=findings(decision.curve) if terms.trace else None,
        arithmetic=form.ArithmeticRecord(
            precision=rounding.precision,
            device=origin.device,
            allowance=decision.allowance,
            allowance_is="proved" if rounding.proved else "measured",
        ),
        libraries={name: _version(name) for name in ("caba", *origin.libraries)},
        limits=[
            *limits,
            *filter(None, [rule.concession, quantised, caveat(decision, update, terms).strip()]),
        ],
        signer=signer,
    )


def _meaning(step: float, steps: Steps) -> str | None:
    if step and len(steps.entries) > 1:
        return f"entry {steps.entry(step)!r}"
    return steps.phrase(step) if step and steps.phrase else None


def _labels_digest(update: Update) -> str | None:
    if update.labels is None or not len(update.anchors):
        return None
    return hashlib.sha256(update.labels(np.arange(len(update.anchors))).astype("<i8").tobytes()).hexdigest()


def _tags_digest(update: Update) -> str:
    tags = list(map(update.anchors.tag, range(len(update.anchors))))
    return hashlib.sha256(json.dumps(tags).encode()).hexdigest()


def _model(identity: Identity) -> form.ModelRecord:
    return form.ModelRecord(
        name=identity.name, digest=manifest_digest(identity.files), files=dict(identity.files)
    )


_version = cache(version)
