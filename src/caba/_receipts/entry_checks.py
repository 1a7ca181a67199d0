"""Whether one entry is whole, signed and agrees with itself. This sees bytes and values only."""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

from pydantic import ValidationError
from pydantic_core import from_json

from caba._errors import InputError, VerificationError, some
from caba._files.manifest import manifest_digest
from caba._receipts import entries as form
from caba._receipts.checks import record_contradictions
from caba._receipts.parts import StoredModel
from caba._receipts.signing import open_envelope, signed_by
from caba._receipts.statement import GateRecord


class Link(NamedTuple):
    """A checked entry, the hash that the next one must name, and its signed bytes."""

    entry: form.Entry
    hash: str
    payload: bytes


def is_entry(content: bytes) -> bool:
    """Whether a receipt says that it comes from a store."""
    try:
        return bool(
            from_json(open_envelope(from_json(content)).payload)["predicateType"] == form.ENTRY_PREDICATE
        )
    except (ValueError, KeyError, TypeError, VerificationError):
        return False


def open_entry(content: bytes | str) -> Link:
    """Parse a signed entry, and check it against itself.

    Raises:
        InputError: It has a newer format.
        VerificationError: It is malformed, contradicts itself, or was changed after signing.
    """
    try:
        envelope = open_envelope(from_json(content))
        statement = form.EntryStatement.model_validate_json(envelope.payload)
    except ValidationError as error:
        for fault in error.errors():
            found = fault["input"]
            if fault["loc"] == ("predicate", "format_version") and isinstance(found, int) and found > 1:
                raise InputError(
                    f"its format is version {found}; this caba reads {form.ENTRY_FORMAT}. Upgrade caba"
                ) from error
        faults = some(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
        raise VerificationError(f"it is not a well-formed entry: {faults}") from error
    except ValueError as error:
        raise VerificationError(f"it is not whole JSON ({error})") from error
    entry = statement.predicate
    if not signed_by(envelope, entry.signer):
        raise VerificationError("its signature does not match its content")
    found_faults = list(_contradictions(entry.change))
    if {subject.name: subject.digest.sha256 for subject in statement.subject} != form.subject_files(entry):
        found_faults.append("its subject is not its model")
    if found_faults:
        raise VerificationError(f"it contradicts itself: {'; '.join(found_faults)}")
    return Link(entry, hashlib.sha256(envelope.payload).hexdigest(), envelope.payload)


def _contradictions(change: form.Change) -> Iterator[str]:
    if (model := change.model) and model.digest != manifest_digest(model.files):
        yield "its model's files do not match their digest"
    if isinstance(change, form.Proposal):
        yield from record_contradictions(change.gate)
        yield from _proposal_contradictions(change)
    elif isinstance(change, form.Admission):
        yield from record_contradictions(change.gate)
        yield from _admission_contradictions(change)


def _measured(gate: GateRecord, model: StoredModel | None) -> bool:
    return (gate.models.shipped and gate.models.shipped.digest) == (model and model.digest)


def _proposal_contradictions(change: form.Proposal) -> Iterator[str]:
    parts = (change.staged is not None, change.request is not None, change.version is not None)
    expected = {"reject": (False, False, False), "staged": (True, True, False), "accept": (True, False, True)}
    if parts != expected[change.verdict]:
        yield f"the verdict is {change.verdict}, which its model, request or version denies"
    if (
        not _measured(change.gate, change.staged)
        or change.gate.models.candidate.digest != change.candidate.digest
    ):
        yield "its models are not those that the gate measured"
    if change.version and change.version.model != change.staged:
        yield "it ships another model than the gate passed"
    if change.request and change.staged and change.request.staged_digest != change.staged.digest:
        yield "its request is about another model"
    if change.contract_digest != change.contract.fingerprint():
        yield "the contract does not match its digest"


def _admission_contradictions(change: form.Admission) -> Iterator[str]:
    claims, accepted = change.utility.claims, change.verdict == "accept"
    statuses = {claim.status for claim in claims}
    verdict = "reject" if "fail" in statuses else "accept" if statuses == {"pass"} else "defer"
    if change.verdict != verdict or accepted != (change.version is not None):
        yield f"the verdict is {change.verdict}, which its comparisons or version deny"
    if change.version and not _measured(change.gate, change.version.model):
        yield "it ships another model than the gate passed"
    answered = {(c.task, c.role, c.comparator, c.threshold) for c in claims if c.slice is None}
    if answered != {(d.task, d.role, d.comparator, d.threshold) for d in change.request.demands}:
        yield "its comparisons are not those that its request fixed"
