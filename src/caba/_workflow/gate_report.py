"""The report of a one-off gate, from its output folder."""

import os
from typing import Any

from caba._errors import InputError
from caba._receipts.statement import GATE_PREDICATE, GateRecord
from caba._report.build import gate_report
from caba._workflow.verify import verify


def receipt_report(receipt: str | os.PathLike[str], **options: Any) -> str:
    """Check a gate's receipt and the model beside it, then report it.

    Raises:
        VerificationError: The receipt or the model has changed.
        InputError: It is not a gate's receipt, or the report cannot be written.
    """
    statement = verify(receipt).receipt
    if statement["predicateType"] != GATE_PREDICATE:
        raise InputError(
            f"{receipt}: this was exported from a store. "
            f"Run caba report {statement['predicate']['number']} "
            "there."
        )
    return gate_report(GateRecord.model_validate(statement["predicate"]), **options)
