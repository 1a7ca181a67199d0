"""Whether a receipt is whole and agrees with itself. This sees bytes and values only."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json

from caba._errors import InputError, VerificationError, some
from caba._files.manifest import manifest_digest
from caba._receipts.signing import open_envelope, signed_by
from caba._receipts.statement import FORMAT_VERSION, GateRecord, Statement, subjects_of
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
    shipped = record.models.shipped.files if record.models.shipped else {}
    faults = {
        "changed": [name for name in shipped if name in found and found[name] != shipped[name]],
        "missing": [name for name in shipped if name not in found],
        "not in the receipt": [name for name in found if name not in shipped],
    }
    return [f"{fault}: {some(names)}" for fault, names in faults.items() if names]


def _json(content: bytes, failure: type[Exception]) -> Any:
    try:
        return from_json(content)
    except ValueError as error:
        raise failure(f"it is not whole JSON ({error})") from error


def _contradictions(statement: Statement) -> Iterator[str]:
    record = statement.predicate
    contract, measured, allowance = record.contract, record.measurement, record.arithmetic.allowance
    accepted = record.verdict == "accept"
    if statement.subject != subjects_of(record):
        yield "its subject is not what it shipped"
    if record.contract_digest != contract.digest_of_json():
        yield "the contract does not match its digest"
    for role, model in record.models:
        if model and model.digest != manifest_digest(model.files):
            yield f"the {role} model's files do not match its digest"
    if not accepted == (record.step > 0) == (record.models.shipped is not None):
        yield f"the verdict is {record.verdict}, which its step or shipped model denies"
    if accepted and measured.step != record.step:
        yield "the step kept is not the one measured"
    if accepted and not record.anchors.count and not contract.allow_empty_anchors:
        yield "it accepts on no anchors"
    if (
        accepted
        and record.anchors.count
        and not (allowance >= 0 and measured.worst_kl + allowance <= contract.budget)
    ):
        yield "the worst KL does not fit the budget"
    try:
        steps = grid_steps(grid=contract.grid, min_step=contract.min_step)
    except InputError:
        steps = []
    refuted = [witness.step for witness in record.witnesses if not witness.kl + allowance <= contract.budget]
    if record.step not in [0, *steps] or sorted([*refuted, *record.unchanged_steps]) != sorted(
        s for s in steps if s > record.step
    ):
        yield "its witnesses do not refute exactly the larger steps of its grid"
