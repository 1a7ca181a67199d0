"""A gate's output folder: the model and its receipt, whole or not at all.

A folder is replaced only when nothing is lost by it: it is empty, or holds an earlier rejection, or an
untouched earlier result for the same two models, which can be made again.
"""

import json
from datetime import datetime
from pathlib import Path
from typing import Any

from caba._errors import CabaError, InputError, some
from caba._files.folders import NEW_FOLDER, entries_to_replace, written
from caba._files.manifest import RECEIPT_NAME, files_beside, manifest
from caba._models.update import Provenance, Update
from caba._receipts.checks import file_faults, open_receipt
from caba._receipts.signing import SigningKey
from caba._receipts.statement import statement_bytes
from caba._workflow.gate_receipt import gate_record
from caba._workflow.retention import Decision, Terms


def require_replaceable(out: Path, origin: Provenance | None) -> None:
    """Check the folder; `origin` is None before the models are loaded.

    Raises:
        InputError: Writing there would lose something.
    """
    entries = entries_to_replace(out)
    if not entries:
        return
    try:
        record = open_receipt((out / RECEIPT_NAME).read_bytes()).record
    except (OSError, CabaError) as error:
        raise InputError(
            f"{out}: it holds {some(entries)}, and no whole receipt of a gate. {NEW_FOLDER}"
        ) from error
    if faults := file_faults(record, manifest(out, files_beside(out))):
        raise InputError(f"{out}: it has changed since a gate wrote it ({'; '.join(faults)}). {NEW_FOLDER}")
    models = record.models
    if (
        origin
        and models.shipped
        and (models.current.files, models.candidate.files) != (origin.current.files, origin.candidate.files)
    ):
        raise InputError(
            f"{out}: it holds the model that an earlier gate shipped from other inputs. {NEW_FOLDER}"
        )


def write_output(
    out: Path, decision: Decision, update: Update, terms: Terms, *, created: datetime, key: SigningKey | None
) -> dict[str, Any]:
    """Write the model, if any, and the receipt. Returns the receipt's statement.

    Raises:
        InputError: The folder holds something else, or cannot be written.
    """
    with written(out) as folder:
        if decision.policy:
            decision.policy.save(folder)
        record = gate_record(
            decision, update, terms, folder=folder, created=created, signer=key.public if key else None
        )
        statement = statement_bytes(record)
        (folder / RECEIPT_NAME).write_bytes(key.envelope(statement) if key else statement)
        require_replaceable(out, update.provenance())
    return dict(json.loads(statement))
