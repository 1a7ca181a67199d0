"""Whether a receipt is whole and agrees with itself. This sees bytes and values only."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json

from caba._errors import InputError, VerificationError, some
from caba._files.manifest import manifest_digest
from caba._receipts.signing import open_envelope, signed_by
from caba._receipts.statement import FORMAT_VERSION, ContractRecord, GateRecord, Statement, subjects_of
from caba._retention.grid import grid_steps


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
def _terms(contract: ContractRecord) -> tuple[list[float], str]:
    # A store checks thousands of records under a few contracts.
    return grid_steps(grid=contract.grid, min_step=contract.min_step), contract.digest_of_json()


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
    limits = {None: (contract.budget, record.arithmetic.allowance)} | {
        r.name: (r.budget, r.allowance) for r in record.references
    }

    def fits(kl: float, reference: str | None) -> bool:
        budget, allowance = limits.get(reference, (math.inf, 0))
        return allowance >= 0 and kl + allowance <= budget

    accepted, count = record.verdict == "accept", record.anchors.count
    worst = [(measured.worst_kl, None), *((r.worst_kl, r.name) for r in record.references)]
    steps, digest = _terms(contract)
    passed_over = [w.step for w in record.witnesses if not fits(w.kl, w.reference)] + record.unchanged_steps
    faults = {
        "the contract does not match its digest": record.contract_digest != digest,
        "a model's files do not match its digest": any(
            m and m.digest != manifest_digest(m.files) for _, m in record.models
        ),
        "its step or shipped model denies its verdict": not accepted
        == (record.step > 0)
        == bool(record.models.shipped),
        "the step kept is not the one measured": accepted
        and (measured.step != record.step or record.step not in steps),
        "it accepts on no anchors": accepted and not count and not contract.allow_empty_anchors,
        "the worst KL does not fit the budget": accepted and count and not all(fits(*pair) for pair in worst),
        "its witnesses do not refute exactly the larger steps": sorted(passed_over)
        != sorted(s for s in steps if s > record.step),
    }
    return (fault for fault, found in faults.items() if found)
