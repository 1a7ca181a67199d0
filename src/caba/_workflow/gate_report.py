"""The report of a one-off gate, from its result or its output folder."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from caba._errors import InputError
from caba._receipts.statement import GATE_PREDICATE, GateRecord
from caba._report.build import Out, publish
from caba._report.story import gate_story
from caba._workflow.findings import Drift
from caba._workflow.verify import verify


def gate_statement(receipt: str | os.PathLike[str]) -> dict[str, Any]:
    """Check a gate's receipt and the model beside it.

    Raises:
        VerificationError: The receipt or the model has changed.
        InputError: It is not a gate's receipt.
    """
    statement = verify(receipt).receipt
    if statement["predicateType"] != GATE_PREDICATE:
        raise InputError(
            f"{receipt}: this was exported from a store. "
            f"Run caba report {statement['predicate']['number']} there."
        )
    return statement


def result_report(statement: Mapping[str, Any], drift: Drift | None, out: Out, **options: Any) -> str:
    """Report a gate's statement, with its worst anchors if they are at hand."""
    record = GateRecord.model_validate(statement["predicate"])
    return publish(gate_story(record, asdict(drift) if drift else None), out, **options)
