"""Whether a receipt is whole and agrees with itself. This sees bytes and values only."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json

from caba._errors import InputError, VerificationError, some
from caba._files.manifest import manifest_digest
from caba._receipts.signing import open_envelope, signed_by
from caba._receipts.statement import (
    FORMAT_VERSION,
    ContractRecord,
    Finding,
    GateRecord,
    Statement,
    subjects_of,
)
from caba._retention.steps import CONTINUOUS_PARTS


@dataclass(frozen=True)
class Opened:
    """A receipt that is whole. If it names a signer, that key signed it."""

    statement: dict[str, Any]
    record: GateRecord


def open_receipt(content: bytes) -> Opened:
    """Parse a receipt, signed or not, and check it against itself.

    Raises:
        InputError: It is not JSON, or has a newer format.
        VerificationError: It is malformed, contradicts itself, or was changed after signing.
    """
    document = _json(content, InputError)
    envelope = open_envelope(document) if isinstance(document, dict) and "payload" in document else None
    if envelope:
        document = _json(envelope.payload, VerificationError)
    try:
        statement = Statement.model_validate(document)
    except ValidationError as error:
        faults = error.errors()
        for fault in faults:
            if (
                fault["loc"] == ("predicate", "format_version")
                and isinstance(fault["input"], int)
                and fault["input"] > FORMAT_VERSION
            ):
                raise InputError(
                    f"its format is version {fault['input']}; this caba reads {FORMAT_VERSION}. Upgrade caba"
                ) from error
        found = some(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in faults)
        raise VerificationError(f"it is not a well-formed receipt: {found}") from error
    record = statement.predicate
    if envelope and not (record.signer and signed_by(envelope, record.signer)):
        raise VerificationError("its signature does not match its content")
    if record.signer and not envelope:
        raise VerificationError("it names a signer, but its signature has been removed")
    if found_faults := list(_contradictions(statement)):
        raise VerificationError(f"it contradicts itself: {'; '.join(found_faults)}")
    return Opened(document, record)


def file_faults(record: GateRecord, found: Mapping[str, str]) -> list[str]:
    """How a folder's files differ from those that the decision shipped."""
    return differing_files(record.models.shipped.files if record.models.shipped else {}, found)


def differing_files(shipped: Mapping[str, str], found: Mapping[str, str]) -> list[str]:
    """How one manifest differs from the one expected."""
    faults = {
        "changed": [name for name in shipped if name in found and found[name] != shipped[name]],
        "missing": [name for name in shipped if name not in found],
        "not in the receipt": [name for name in found if name not in shipped],
    }
    return [f"{fault}: {some(names)}" for fault, names in faults.items() if names]


@lru_cache(maxsize=64)
def _terms(written: str) -> tuple[list[float], str, bool]:
    # A store checks thousands of records under a few contracts.
    contract = ContractRecord.model_validate_json(written)
    steps = contract.steps()
    whole = (
        (contract.grid is None) != (contract.entries is None)
        and not (contract.entries and contract.continuous)
        and (contract.violations is not None) == (contract.name == "violations")
        and (contract.quantile or 0) >= 1e-6 * (contract.name == "quantile")
        and (contract.quantile is not None) == (contract.name == "quantile")
    )
    return steps, contract.digest_of_json(), whole


def _json(content: bytes, failure: type[Exception]) -> Any:
    try:
        return from_json(content)
    except ValueError as error:
        raise failure(f"it is not whole JSON ({error})") from error


def _contradictions(statement: Statement) -> Iterator[str]:
    if statement.subject != subjects_of(statement.predicate):
        yield "its subject is not what it shipped"
    yield from record_contradictions(statement.predicate)


def record_contradictions(record: GateRecord) -> Iterator[str]:
    """The ways in which a decision's figures do not bear out its verdict."""
    contract, measured = record.contract, record.measurement
    budgets = {(b.reference, b.tag): b for b in record.budgets}

    def refutes(witness: Finding) -> bool:
        budget = budgets.get((witness.reference, witness.tag))
        return (
            budget is not None
            and not budget.admits(witness.score)
            and _agree(contract, witness.kl, witness.score)
        )

    accepted, count = record.verdict == "accept", record.anchors.count
    steps, digest, whole = _terms(contract.model_dump_json())
    passed_over = [w.step for w in record.witnesses if refutes(w)] + record.unchanged_steps
    on_offer = record.step in steps
    if contract.continuous:
        passed_over = [step for step in passed_over if step in steps or step <= record.step]
        on_offer |= (
            contract.min_step <= record.step == round(record.step * CONTINUOUS_PARTS) / CONTINUOUS_PARTS
        )
    faults = {
        "the contract's settings do not go together": not whole,
        "the contract does not match its digest": record.contract_digest != digest,
        "a model's files do not match its digest": any(
            m and m.digest != manifest_digest(m.files) for _, m in record.models
        ),
        "its step or shipped model denies its verdict": not accepted
        == (record.step > 0)
        == bool(record.models.shipped),
        "the step kept is not the one measured": accepted and (measured.step != record.step or not on_offer),
        "it accepts on no anchors": accepted and not count and not contract.allow_empty_anchors,
        "its budgets are not those of its contract and anchors": not _budgets_agree(record),
        "its drift does not fit the budget": accepted and not _all_fit(record),
        "its witnesses do not refute exactly the larger steps": sorted(passed_over)
        != sorted(s for s in steps if s > record.step),
    }
    return (fault for fault, found in faults.items() if found)


def _agree(contract: ContractRecord, kl: float, score: float) -> bool:
    return contract.name != "worst-position" or kl == score or (kl != kl and score != score)


def _all_fit(record: GateRecord) -> bool:
    worst = {None: record.measurement.worst_kl} | {r.name: r.worst_kl for r in record.references}
    return all(budget.admits(budget.score) for budget in record.budgets) and all(
        kl == kl
        and _agree(
            record.contract, kl, max((b.score for b in record.budgets if b.reference == name), default=0)
        )
        for name, kl in worst.items()
    )


def _budgets_agree(record: GateRecord) -> bool:
    contract = record.contract
    expected = {None: record.anchors.count} | {r.name: r.anchors for r in record.references}
    amounts: dict[str | None, tuple[float, float]] = {None: (contract.budget, record.arithmetic.allowance)}
    amounts |= {r.name: (r.budget, r.allowance) for r in record.references}
    covered = dict.fromkeys(expected, 0)
    for own in record.budgets:
        if own.reference not in covered:
            return False
        covered[own.reference] += own.anchors
        if own.tag is None:
            if (own.budget, own.allowance) != amounts[own.reference]:
                return False
        elif own.tag not in contract.tag_budgets or (
            own.reference is None and own.budget != contract.tag_budgets[own.tag]
        ):
            return False
    tags = {own.tag for own in record.budgets if own.reference is None}
    return covered == expected and all(point.tag in tags for point in record.trace or ())
