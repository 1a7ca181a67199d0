"""Writing down a gate's decision."""

from collections.abc import Sequence
from datetime import datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path

from caba._files.manifest import files_beside_receipt, manifest, manifest_digest
from caba._models.update import Identity, Update
from caba._receipts import statement as form
from caba._retention.scores import Peak
from caba._workflow.retention import Decision, Terms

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
    shipped = Identity("shipped", manifest(folder, files_beside_receipt(folder))) if decision.policy else None
    rounding = update.arithmetic.rounding

    def findings(peaks: dict[float, Peak], sources: dict[float, str]) -> list[form.Finding]:
        return [
            form.Finding(
                step=step,
                anchor=update.anchors.id(peak.anchor),
                position=peak.position,
                kl=peak.kl,
                reference=sources.get(step),
            )
            for step, peak in peaks.items()
        ]

    contract = form.ContractRecord(
        name="worst-position",
        divergence="kl",
        direction="forward",
        budget=terms.budget,
        temperature=terms.temperature,
        path=origin.path,
        grid=terms.grid,
        min_step=terms.min_step,
        max_rank=origin.max_rank,
        allow_empty_anchors=terms.allow_empty_anchors,
    )
    return form.GateRecord(
        format_version=form.FORMAT_VERSION,
        created=created,
        verdict="accept" if outcome.step else "reject",
        step=outcome.step,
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
            tokens_digest=origin.tokens,
            generated_replies=dict(origin.replies),
            queries=len({*outcome.witnesses, *outcome.curve, outcome.step or 1.0}),
            earlier_queries=earlier_queries,
        ),
        measurement=form.Measurement(
            step=outcome.step or 1.0,
            worst_kl=drift.worst_kl,
            worst_anchor=drift.worst_anchor,
            mean_kl=drift.mean_kl,
            flips=drift.flips,
            scores_digest=decision.scores.digest(),
        ),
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
        witnesses=findings(outcome.witnesses, decision.refuted_by),
        unchanged_steps=decision.unchanged,
        trace=findings(outcome.curve, {}) if terms.trace else None,
        arithmetic=form.ArithmeticRecord(
            precision=rounding.precision,
            device=origin.device,
            allowance=decision.allowance,
            allowance_is="proved" if rounding.proved else "measured",
        ),
        libraries={name: _version(name) for name in ("caba", *origin.libraries)},
        limits=list(limits),
        signer=signer,
    )


def _model(identity: Identity) -> form.ModelRecord:
    return form.ModelRecord(
        name=identity.name, digest=manifest_digest(identity.files), files=dict(identity.files)
    )


_version = cache(version)
